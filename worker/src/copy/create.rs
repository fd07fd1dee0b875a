//! Running the stored steps. Each commits together with its own removal, so a kill repeats none and skips none.

use std::collections::BTreeMap;
use std::sync::Mutex;

use syncline_common::host::Context;
use syncline_common::pg::{Client, Sql, quote, roomy, to_json};
use syncline_common::{Fault, Result, lock};

use super::steps::{Need, Phase, Step};
use crate::target::stored::Stored;

/// The object is there already: a table, an object, a function, a schema, or a partition's inherited primary key.
const EXISTS: [&str; 5] = ["42P07", "42710", "42723", "42P06", "42P16"];

/// Statements that store steps after those that are there.
pub fn store(link: &str, steps: &[Step]) -> String {
    let (link, steps) = (quote::literal(link), quote::literal(&to_json(steps)));
    format!(
        "INSERT INTO syncline.target_steps
         SELECT {link}, place + (SELECT coalesce(max(number), 0) FROM syncline.target_steps WHERE link = {link}), step
         FROM json_array_elements({steps}) WITH ORDINALITY AS given (step, place);"
    )
}

pub async fn discard(client: &mut Client, link: &str, numbers: &[i32]) -> Result<()> {
    let sql = "DELETE FROM syncline.target_steps WHERE link = $1 AND number = ANY ($2::int[])";
    client.value(sql, &[link, &format!("{{{}}}", quote::join(numbers, ","))]).await.map(drop)
}

pub async fn connect(context: &Context) -> Result<Client> {
    let mut client = context.server()?.client().await?;
    context.lease().join(&mut client).await?;
    client.run("SET synchronous_commit = off; SET check_function_bodies = off").await?;
    Ok(client)
}

/// Runs the steps of one phase, on up to `streams` sessions. Returns what is stored afterwards.
pub async fn run(context: &Context, client: &mut Client, phase: Phase, streams: usize) -> Result<Stored> {
    let stored = Stored::load(client, &context.lease()).await?;
    let steps: Vec<_> = stored.steps.iter().filter(|(_, step)| step.phase == phase).collect();
    let mut per_table = BTreeMap::<_, usize>::new();
    steps.iter().for_each(|(_, step)| *per_table.entry(&step.needs).or_default() += 1);
    let (count, waiting, failures) = (steps.len(), Mutex::new(steps.into_iter()), Mutex::new(stored.notes.clone()));
    if count == 0 {
        return Ok(stored);
    }
    let (waiting, failures, per_table, first) = (&waiting, &failures, &per_table, &*client);
    let stream = |number: usize| async move {
        // The caller is not using its own session meanwhile.
        let mut client = if number == 0 { first.clone() } else { connect(context).await? };
        if phase == Phase::Index {
            client.run(&roomy("maintenance_work_mem", streams)).await?;
        }
        while let Some((number, step)) = { lock(waiting).next() } {
            // A table's indexes that keep every stream busy are built sooner without the server's parallel workers.
            let crowded = streams > 1 && per_table[&step.needs] >= streams;
            one(&mut client, &context.lease().link, (*number, step), crowded, failures).await?;
        }
        Ok::<_, Fault>(())
    };
    futures_util::future::try_join_all((0..streams.min(count)).map(stream)).await?;
    Stored::load(client, &context.lease()).await
}

async fn one(
    client: &mut Client,
    link: &str,
    (number, step): (i32, &Step),
    crowded: bool,
    failures: &Mutex<Vec<String>>,
) -> Result<()> {
    let this = format!("link = {} AND number = {number}", quote::literal(link));
    let remove = format!("DELETE FROM syncline.target_steps WHERE {this}");
    // A dump qualifies all its names, but an index or a check may call a function whose body does not.
    let path = if step.phase == Phase::Early { "= ''" } else { "TO DEFAULT" };
    let alone = if crowded { "SET LOCAL max_parallel_maintenance_workers = 0;" } else { "" };
    let Err(fault) = client.run(&format!("{remove}; SET LOCAL search_path {path}; {alone} {}", step.sql)).await else {
        return Ok(());
    };
    let Fault::Database { code, message, .. } = &fault else { return Err(fault) };
    match step.need {
        _ if fault.passes() => Err(fault),
        need if need == Need::Incidental || (step.may_exist && EXISTS.contains(&code.as_str())) => {
            client.run(&remove).await
        }
        Need::Essential => {
            // The cause is often an extension or a type that could not be created before it.
            let earlier: String =
                lock(failures).iter().take(3).map(|failure| format!("\n  before that, {failure}")).collect();
            let retry = format!(
                "UPDATE syncline.target_steps SET failure = NULL WHERE link = {} AND step::text <> 'null'",
                quote::literal(link)
            );
            client.run(&retry).await?;
            Err(Fault::Creation { object: step.object.clone(), cause: format!("{message}{earlier}") })
        }
        _ => {
            let failure = format!("{} was not created: {message}", step.object);
            tracing::warn!("{failure}");
            client
                .run(&format!("UPDATE syncline.target_steps SET failure = {} WHERE {this}", quote::literal(&failure)))
                .await?;
            lock(failures).push(failure);
            Ok(())
        }
    }
}
