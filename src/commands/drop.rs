use std::path::Path;

use syncline_common::control::{Command, GroupCommand};
use syncline_common::definition::Definitions;
use syncline_common::{Fault, Result};

use super::Subject;
use crate::control::{Consent, Control};
use crate::local::LocalCluster;
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    subject: Subject,
    /// Forget the link even if one of its databases is there, and cannot be cleaned up
    #[arg(long, conflicts_with = "group")]
    force: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Options { subject, force, consent }: Options, folder: &Path) -> Result<()> {
    let what = subject
        .group
        .iter()
        .map(|group| format!("group {group}"))
        .chain(subject.link.iter().map(|link| format!("link {link}")))
        .collect::<String>();
    consent.obtain(&match subject.group {
        Some(_) => {
            format!("This forgets {what}. Its members go on alone, so readers may see part of a global transaction.")
        }
        None => format!(
            "This removes the slot, the publication and the queues of {what}, and gives the source's tables their own \
         replica identities back.\nThe target keeps its tables, and changes that are not yet imported are lost to it. \
         If the link is in a synchronous group, that is stopped.\nIf it has been cut over, its source takes writes again."
        ),
    })?;
    // The folder of a `run` that has been stopped is served just for this.
    let mut stopped = match LocalCluster::made(folder)? {
        true => LocalCluster::open(folder)
            .await
            .map(Some)
            .or_else(|fault| matches!(fault, Fault::FolderInUse(_)).then_some(None).ok_or(fault))?,
        false => None,
    };
    if let Some(cluster) = &mut stopped {
        cluster.serve(Definitions::default(), None).await?;
    }
    let mut control = Control::new(folder);
    let outcome = match (subject.group, subject.link) {
        (Some(group), _) => {
            control.command(Command::Group { group, command: GroupCommand::Drop }).await.map(|()| Vec::new())
        }
        (_, link) => control.drop_link(&link.expect("one of the two is required"), force).await,
    };
    if let Some(cluster) = stopped {
        cluster.close().await;
    }
    outcome?.iter().for_each(|left| eprintln!("warning: {left}"));
    print::out(format_args!("dropped {what}"));
    Ok(())
}
