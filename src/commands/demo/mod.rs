//! `demo`: two throwaway servers, first with one link between them, then with a group of two.

mod link;
mod shards;

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use syncline_common::control::ToCoordinator;
use syncline_common::definition::Definitions;
use syncline_common::pg::sandbox::Sandbox;
use syncline_common::pg::{Client, Server};
use syncline_common::{Fault, Result, Side, blocking};

use crate::control::Control;
use crate::local::LocalCluster;
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    /// How long the load runs, in each of the two parts
    #[arg(long, default_value = "6s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub async fn run(Options { duration }: Options) -> Result<()> {
    let (told_to_stop, programs) = (super::told_to_stop(), Sandbox::programs()?);
    print::out(format_args!("Starting two throwaway servers with the programs in {}", programs.display()));
    let start = |settings: &'static str| {
        let programs = programs.clone();
        blocking(move || Sandbox::start(&programs, settings))
    };
    let (source, target) = tokio::join!(start("wal_level = logical\nmax_prepared_transactions = 10"), start(""));
    let (source, target) = (source?, target?);
    let folder = tempfile::tempdir().map_err(|error| Fault::disk(&std::env::temp_dir(), error))?;
    let both = async {
        let verdict = link::show(&source, &target, &folder.path().join("link"), duration).await?;
        shards::show(&source, &target, &folder.path().join("shards"), duration, &verdict).await
    };
    tokio::select! {
        outcome = both => outcome,
        () = told_to_stop => Err(Fault::Refused("the demo was interrupted".into())),
    }
}

async fn connect(side: Side, server: &Sandbox, database: &str) -> Result<Client> {
    Server::resolve(side, &server.url(database), None)?.client().await
}

async fn caught_up(folder: &Path) -> Result<()> {
    Control::new(folder).call(Duration::MAX, &ToCoordinator::Wait { links: Vec::new() }).await
}

/// Serves the definitions and shows their status under a heading, until `load` has ended and all of it is imported.
async fn serve(
    folder: &Path,
    definitions: Definitions,
    heading: &str,
    load: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut cluster, live) = (LocalCluster::open(folder).await?, std::io::stdout().is_terminal());
    let view = async {
        let mut control = Control::new(folder);
        loop {
            tokio::time::sleep(Duration::from_millis(if live { 250 } else { 2000 })).await;
            let status = print::status(&control.status().await?);
            print::out(if live {
                format!("{}{heading}\n{status}\n", super::status::CLEAR)
            } else {
                format!("{status}\n")
            });
        }
    };
    print::out(heading);
    let outcome = tokio::select! {
        outcome = super::run::serve(&mut cluster, definitions, Default::default(), false) => outcome,
        outcome = async { load.await?; caught_up(folder).await } => outcome,
        outcome = view => outcome,
    };
    cluster.close().await;
    outcome
}
