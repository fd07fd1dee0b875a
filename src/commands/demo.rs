use std::io::IsTerminal;
use std::path::Path;
use std::time::{Duration, Instant};

use syncline_common::control::ToCoordinator;
use syncline_common::pg::sandbox::Sandbox;
use syncline_common::pg::{Client, Server, Sql};
use syncline_common::{Fault, Result, Side, blocking};

use crate::control::Control;
use crate::local::LocalCluster;
use crate::print;

const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, owner text NOT NULL, balance bigint NOT NULL);
    CREATE TABLE transfers (id bigserial PRIMARY KEY, payer int REFERENCES accounts, payee int REFERENCES accounts, amount int);
    INSERT INTO accounts SELECT id, 'customer ' || id, 1000 FROM generate_series(1, 100000) AS id;";
const TRANSFERS: &str = "DO $$ DECLARE t public.transfers; BEGIN FOR i IN 1..200 LOOP
      INSERT INTO public.transfers (payer, payee, amount)
      VALUES (1 + floor(random() * 100000), 1 + floor(random() * 100000), random() * 100) RETURNING * INTO t;
      UPDATE public.accounts SET balance = balance - t.amount WHERE id = t.payer;
      UPDATE public.accounts SET balance = balance + t.amount WHERE id = t.payee;
      COMMIT;
    END LOOP; END $$";
const DIGEST: &str = "SELECT format('%s accounts holding %s, %s transfers, checksum %s', count(*), sum(balance),
      (SELECT count(*) FROM public.transfers),
      left(md5(sum(hashtextextended(a::text, 0)) || ' ' || (SELECT sum(hashtextextended(t::text, 0)) FROM public.transfers t)), 12))
    FROM public.accounts a";

#[derive(clap::Args)]
pub struct Options {
    /// How long the load runs
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(options: Options) -> Result<()> {
    let (told_to_stop, programs) = (super::told_to_stop(), Sandbox::programs()?);
    print::out(format_args!("Starting two throwaway servers with the programs in {}", programs.display()));
    let start = |settings: &'static str| {
        let programs = programs.clone();
        blocking(move || Sandbox::start(&programs, settings))
    };
    let (source, target) = tokio::join!(start("wal_level = logical"), start(""));
    let (source, target) = (source?, target?);
    let folder = tempfile::tempdir().map_err(|error| Fault::disk(&std::env::temp_dir(), error))?;
    let (from, to) = (source.url("postgres"), target.url("postgres"));
    let mut writer = Server::resolve(Side::Source, &from, None)?.client().await?;
    writer.run(&format!("SET search_path = public; SET synchronous_commit = off; {SCHEMA}")).await?;
    let reader = Server::resolve(Side::Target, &to, None)?.client().await?;

    let command = format!("syncline run --source {from} \\\n             --target {to}");
    let mut cluster = LocalCluster::open(folder.path()).await?;
    let outcome = tokio::select! {
        outcome = super::run::serve(&mut cluster, super::run::main_link(from, to)?, false) => outcome,
        outcome = show(folder.path(), &command, writer, reader, options.duration) => outcome,
        () = told_to_stop => Err(Fault::Refused("the demo was interrupted".into())),
    };
    cluster.close().await;
    outcome
}

async fn show(folder: &Path, command: &str, mut source: Client, mut target: Client, duration: Duration) -> Result<()> {
    let (mut control, began, live) = (Control::new(folder), Instant::now(), std::io::stdout().is_terminal());
    let heading = format!("Money moves between 100,000 accounts, while this copies and follows them:\n\n{command}\n");
    let mut writer = source.clone();
    let load = async {
        loop {
            writer.run(TRANSFERS).await?;
            if began.elapsed() >= duration {
                return Ok::<_, Fault>(());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let view = async {
        print::out(&heading);
        loop {
            tokio::time::sleep(Duration::from_millis(if live { 250 } else { 2000 })).await;
            let status = print::status(&control.status().await?);
            print::out(if live {
                format!("{}{heading}\n{status}", super::status::CLEAR)
            } else {
                format!("{status}\n")
            });
        }
    };
    tokio::select! {
        outcome = load => outcome?,
        outcome = view => return outcome,
    }
    control.call::<()>(Duration::MAX, &ToCoordinator::Wait { links: Vec::new() }).await?;
    let (there, here) = tokio::try_join!(source.value(DIGEST, &[]), target.value(DIGEST, &[]))?;
    print::out(format_args!(
        "\nsource: {}\ntarget: {}",
        there.as_deref().unwrap_or_default(),
        here.as_deref().unwrap_or_default()
    ));
    if there != here {
        return Err(Fault::Refused("the two sides differ".into()));
    }
    print::out("Both sides are equal.");
    Ok(())
}
