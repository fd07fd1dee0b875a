use std::path::Path;

use syncline_common::Result;
use syncline_common::control::{Command, GroupCommand};
use syncline_common::definition::Label;
use syncline_common::pg::quote;

use crate::control::{Consent, Control};

#[derive(clap::Args)]
pub struct Options {
    /// The links to start [default: all]
    #[arg(value_name = "LINK")]
    links: Vec<Label>,
    /// Start a synchronous group
    #[arg(long, conflicts_with = "links")]
    group: Option<Label>,
    /// Forget where they were, and copy their sources again
    #[arg(long)]
    init: bool,
    /// With --init, discard changes that are not imported
    #[arg(long, short, requires = "init")]
    force: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn request(links: Vec<Label>, init: bool, force: bool, consent: &Consent) -> Result<Command> {
    if !init {
        return Ok(Command::Start { links });
    }
    let which = if links.is_empty() { "every link".into() } else { quote::join(&links, ", ") };
    consent.obtain(&format!(
        "This discards the queues of {which}, empties the linked tables on the target, and copies them again."
    ))?;
    Ok(Command::Initialize { links, force })
}

pub async fn run(Options { links, group, init, force, consent }: Options, folder: &Path) -> Result<()> {
    let mut control = Control::new(folder);
    let command = match group {
        Some(group) if init => request(control.members(&group).await?, init, force, &consent)?,
        Some(group) => Command::Group { group, command: GroupCommand::Start },
        None => request(links, init, force, &consent)?,
    };
    control.command(command).await
}
