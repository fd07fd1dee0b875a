use std::path::Path;

use syncline_common::control::Command as Order;
use syncline_common::definition::Label;
use syncline_common::member::{NODE_FILE, Stored};
use syncline_common::{Fault, Result, folder};

use crate::control::{Consent, Control};
use crate::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes, and those who have logged in
    List,
    /// Move a node's links to others, and place no more on it
    Drain {
        name: Label,
        /// Let it take links again
        #[arg(long)]
        cancel: bool,
    },
    /// Take a node or a login out of the cluster, and revoke its certificate
    Remove {
        name: Label,
        #[command(flatten)]
        consent: Consent,
    },
    /// Rebuild a lost quorum from the stopped coordinator in --data-dir
    Recover {
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(command: Command, folder: &Path) -> Result<()> {
    let mut control = Control::new(folder);
    match command {
        Command::List => {
            let status = control.status().await?;
            print::out(print::nodes(status.nodes.iter().chain(&status.people), &status));
            Ok(())
        }
        Command::Drain { name, cancel } => control.command(Order::Drain { node: name, draining: !cancel }).await,
        Command::Remove { name, consent } => {
            consent.obtain(&format!("This revokes the certificate of {name}. It can come back only with an empty data folder and a new token."))?;
            control.status().await?;
            match control.command(Order::Remove { member: name.clone() }).await {
                Err(Fault::Revoked) if control.own_name() == Some(name) => Ok(()),
                outcome => outcome,
            }
        }
        Command::Recover { consent } => recover(folder, &consent),
    }
}

fn recover(folder: &Path, consent: &Consent) -> Result<()> {
    let stored = folder::load::<Stored>(&folder.join(NODE_FILE))?.filter(|stored| stored.authority.is_some());
    let stored =
        stored.ok_or_else(|| Fault::Usage(format!("{} is not a coordinator's data folder", folder.display())))?;
    let _lock = folder::Lock::take(folder)?;
    consent.obtain(
        "This makes this coordinator the cluster's only one, and revokes the others, which must never be started again.\n\
         Commands that it had not yet heard of are lost, removals of members included.",
    )?;
    syncline_coordinator::recover(folder, stored.credentials.certified()?.identity.id)?;
    print::out("recovered: start this coordinator, then add new ones with `syncline token coordinator`");
    Ok(())
}
