//! `pause`, `resume`, `event` and `sync`.

use std::path::Path;

use syncline_common::Result;
use syncline_common::control::{Command, GroupCommand};
use syncline_common::definition::Label;
use syncline_common::definition::import::{Code, Method};

use super::{Subject, one_of};
use crate::control::Control;

#[derive(clap::Args)]
pub struct Pause {
    #[command(flatten)]
    subject: Subject,
    /// Pause exactly at the next event, whatever its code
    #[arg(long, conflicts_with = "group")]
    at_event: bool,
}

#[derive(clap::Args)]
pub struct Resume {
    #[command(flatten)]
    subject: Subject,
    /// The method to import by [default: the present one]
    #[arg(long, conflicts_with = "group", value_parser = one_of([("transaction", Method::Transaction), ("table", Method::Table)]))]
    method: Option<Method>,
}

#[derive(clap::Args)]
pub struct Event {
    link: Label,
    /// A number from 1 to 255
    code: Code,
}

#[derive(clap::Args)]
pub struct SyncPoint {
    group: Label,
}

pub async fn pause(Pause { subject, at_event }: Pause, folder: &Path) -> Result<()> {
    Control::new(folder).command(subject.command(GroupCommand::Pause, |link| Command::Pause { link, at_event })).await
}

pub async fn resume(Resume { subject, method }: Resume, folder: &Path) -> Result<()> {
    Control::new(folder).command(subject.command(GroupCommand::Resume, |link| Command::Resume { link, method })).await
}

pub async fn event(Event { link, code }: Event, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Event { link, code }).await
}

pub async fn sync(SyncPoint { group }: SyncPoint, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Group { group, command: GroupCommand::Sync }).await
}
