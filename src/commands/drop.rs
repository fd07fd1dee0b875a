use std::path::Path;

use syncline_common::control::Command;
use syncline_common::definition::{Definitions, Label};
use syncline_common::{Fault, Result};

use crate::control::{Consent, Control};
use crate::local::LocalCluster;
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    link: Label,
    /// Forget the link even if one of its databases cannot be cleaned up
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Options { link, force, consent }: Options, folder: &Path) -> Result<()> {
    consent.obtain(&format!(
        "This removes the slot, the publication and the queues of link {link}, and gives the source's tables their own \
         replica identities back.\nThe target keeps its tables, and changes that are not yet imported are lost to it."
    ))?;
    // The folder of a `run` that has been stopped is served just for this.
    let mut stopped = match LocalCluster::made(folder)? {
        true => LocalCluster::open(folder)
            .await
            .map(Some)
            .or_else(|fault| matches!(fault, Fault::FolderInUse(_)).then_some(None).ok_or(fault))?,
        false => None,
    };
    if let Some(cluster) = &mut stopped {
        cluster.serve(Definitions::default()).await?;
    }
    let outcome = Control::new(folder).command(Command::Drop { link: link.clone(), force }).await;
    if let Some(cluster) = stopped {
        cluster.close().await;
    }
    outcome.map(|()| print::out(format_args!("dropped link {link}")))
}
