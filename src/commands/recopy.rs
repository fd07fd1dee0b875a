use std::path::Path;

use syncline_common::change::Name;
use syncline_common::definition::{Label, Pattern};
use syncline_common::pg::quote;
use syncline_common::supply::ToWorker;
use syncline_common::{Result, Side};

use crate::control::Consent;
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    link: Label,
    /// As the target names them. Wildcards are allowed, and a partitioned table stands for its partitions
    #[arg(required = true, value_name = "TABLE", value_parser = |text: &str| Pattern::try_from(text.to_string()))]
    tables: Vec<Pattern>,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Options { link, tables, consent }: Options, folder: &Path) -> Result<()> {
    super::holding(folder, async |control| {
        let mut worker = control.open(&link, Side::Target, ToWorker::Recopy(tables)).await?;
        let names = quote::join(worker.incoming.receive::<Vec<Name>>().await?, ", ");
        consent.obtain_meanwhile(format!("This replaces the target's rows with the source's in {names}.")).await?;
        worker.outgoing.send(&()).await?;
        worker.incoming.receive::<()>().await?;
        control.retry(&link).await?;
        print::out(format_args!("the copy has begun: `syncline wait {link}` returns once it is done"));
        Ok(())
    })
    .await
}
