//! Two shards merge into one table, while money moves between them by two-phase commit.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use syncline_common::definition::Definitions;
use syncline_common::pg::Sql;
use syncline_common::pg::sandbox::Sandbox;
use syncline_common::{Fault, Result, Side, folder};

use super::{caught_up, connect, serve};
use crate::print;

const SHARDS: [&str; 2] = ["east", "west"];
const ACCOUNTS: usize = 1000;
const TOTAL: i64 = 2_000_000;
const TABLE: &str = "CREATE TABLE public.accounts (id int PRIMARY KEY, balance bigint NOT NULL);";
const GROUP: &str = "[group.bank]\nlinks = [\"east\", \"west\"]\nsync_interval = \"100ms\"\nglobal_id = '^(.*)-'\n";
const AUDIT: &str =
    "SELECT json_build_array(sum(balance), (SELECT sync_point FROM syncline.sync_points))::text FROM public.accounts";

/// `before` is what the demo has found so far.
pub async fn show(source: &Sandbox, target: &Sandbox, home: &Path, duration: Duration, before: &str) -> Result<()> {
    connect(Side::Target, target, "postgres").await?.run("CREATE DATABASE merged").await?;
    let (mut merged, mut shards, mut text) =
        (connect(Side::Target, target, "merged").await?, Vec::new(), String::new());
    merged.run(TABLE).await?;
    for (number, name) in SHARDS.into_iter().enumerate() {
        connect(Side::Source, source, "postgres").await?.run(&format!("CREATE DATABASE {name}")).await?;
        let (mut shard, first) = (connect(Side::Source, source, name).await?, number * ACCOUNTS);
        shard.run(&format!("{TABLE} INSERT INTO public.accounts SELECT {first} + id, 1000 FROM generate_series(1, {ACCOUNTS}) AS id")).await?;
        shards.push(shard);
        text += &format!(
            "[link.{name}]\nsource = \"{}\"\ntarget = \"{}\"\ncopy = \"append\"\n",
            source.url(name),
            target.url("merged")
        );
    }
    let file = home.join("shards.toml");
    folder::create(home)?;
    std::fs::write(&file, text + GROUP).map_err(|error| Fault::disk(&file, error))?;

    let (mut seen, mut transfers) = (BTreeSet::<(i64, u64)>::new(), 0);
    let load = async {
        caught_up(home).await?;
        let began = Instant::now();
        while began.elapsed() < duration {
            let amount: i32 = rand::random_range(1..100);
            for (number, (shard, share)) in shards.iter_mut().zip([amount, -amount]).enumerate() {
                let id = number * ACCOUNTS + rand::random_range(1..=ACCOUNTS);
                let update = format!("UPDATE public.accounts SET balance = balance + {share} WHERE id = {id}");
                shard.run(&format!("BEGIN; {update}; PREPARE TRANSACTION '{transfers}-{number}'")).await?;
            }
            for (number, shard) in shards.iter_mut().enumerate() {
                shard.run(&format!("COMMIT PREPARED '{transfers}-{number}'")).await?;
                seen.insert(merged.json(AUDIT, &[]).await?);
            }
            transfers += 1;
        }
        Ok(())
    };
    let heading =
        format!("{before}\n\nNow money moves between two shards, which merge into one table as a group:\n\n{GROUP}");
    serve(home, Definitions::read(&file)?, &heading, load).await?;
    seen.insert(merged.json(AUDIT, &[]).await?);
    if let Some((total, point)) = seen.iter().find(|(total, _)| *total != TOTAL) {
        return Err(Fault::Refused(format!("a reader saw a total of {total} at sync point {point}")));
    }
    print::out(format_args!(
        "{transfers} transfers crossed the shards. A reader saw {} sync points, and a total of {TOTAL} at every one.",
        seen.len()
    ));
    Ok(())
}
