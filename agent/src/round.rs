//! A source's part in its group's rounds: it says where its log ends, and what is in doubt.

use syncline_common::codec::Malformed;
use syncline_common::pg::Sql;
use syncline_common::round::{Answer, Ask};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Result};

use crate::Shared;
use crate::source::pin;

const IN_DOUBT: &str =
    "SELECT to_json(ARRAY(SELECT gid FROM pg_prepared_xacts WHERE database = current_database()))::text";

pub async fn converse(shared: &Shared, stream: &mut Stream) -> Result<!> {
    let talk = async {
        loop {
            let ask = stream.incoming.receive().await?;
            stream.outgoing.send(&answer(shared, ask).await?).await?;
        }
    };
    tokio::select! {
        biased;
        fault = shared.context.failed() => Err::<_, Fault>(fault),
        outcome = talk => outcome,
    }
}

async fn answer(shared: &Shared, ask: Ask) -> Result<Answer> {
    shared.queue().await;
    let watcher = shared.watcher().await;
    match ask {
        Ask::Open { thorough } => {
            let looked = match if thorough { watcher.look(shared).await } else { Ok(()) } {
                Err(fault) if fault.sqlstate() == Some("55P03") => false,
                outcome => outcome.map(|()| true)?,
            };
            let position = match pin::for_round(shared).await {
                Some(position) => position,
                None => watcher.log_end().await?,
            };
            Ok(Answer::Opened { position, looked })
        }
        Ask::Close => {
            // A transaction leaves this list only after its end has been logged.
            let in_doubt = watcher.client().json(IN_DOUBT, &[]).await?;
            Ok(Answer::Closed { in_doubt, position: watcher.nudge(shared).await? })
        }
        _ => Err(Malformed("an agent was asked what only a worker can answer").into()),
    }
}
