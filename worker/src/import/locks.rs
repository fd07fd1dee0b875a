//! Telling the operator who holds import up.

use std::time::Duration;

use syncline_common::pg::{Client, Sql};
use syncline_common::report::LinkState;
use syncline_common::{Fault, Result};

use crate::Shared;

const INTERVAL: Duration = Duration::from_secs(1);

/// Looks for lock waits whenever import has been at one thing for a while. May be cancelled.
pub async fn watch(shared: &Shared) -> Fault {
    let mut client = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let slow = {
            let progress = shared.progress.borrow();
            progress.state == LinkState::Copying || progress.is_busy_for(INTERVAL / 2)
        };
        // Whatever keeps this from working keeps import from working too, and is reported there.
        let waits = if slow { look(shared, &mut client).await.ok() } else { None };
        client = client.filter(|_| waits.is_some());
        shared.progress.send_if_modified(|progress| {
            let waits = waits.unwrap_or_default();
            waits.iter().filter(|wait| !progress.lock_waits.contains(wait)).for_each(|wait| tracing::warn!("{wait}"));
            std::mem::replace(&mut progress.lock_waits, waits) != progress.lock_waits
        });
    }
}

async fn look(shared: &Shared, client: &mut Option<Client>) -> Result<Vec<String>> {
    let client = match client {
        Some(client) => client,
        None => client.insert(shared.context.server()?.client().await?),
    };
    let sql = format!(
        "SELECT coalesce(json_agg(DISTINCT 'import waits for a lock on the target, held by ' || CASE WHEN holder = 0 THEN 'a prepared transaction'
           ELSE format('process %s (role %s, application %s)', holder, to_json(usename), to_json(application_name)) END), '[]')::text
         FROM ({}) AS own, unnest(pg_blocking_pids(own.pid)) AS holder LEFT JOIN pg_stat_activity a ON a.pid = holder
         WHERE holder NOT IN ({0})",
        shared.context.lease().sessions()
    );
    client.json(&sql, &[]).await
}
