//! `pause`, `resume` and `event`.

use std::path::Path;

use syncline_common::Result;
use syncline_common::control::Command;
use syncline_common::definition::Label;
use syncline_common::definition::import::{Code, Method};

use super::one_of;
use crate::control::Control;

#[derive(clap::Args)]
pub struct Pause {
    link: Label,
    /// Pause exactly at the next event, whatever its code
    #[arg(long)]
    at_event: bool,
}

#[derive(clap::Args)]
pub struct Resume {
    link: Label,
    /// The method to import by [default: the present one]
    #[arg(long, value_parser = one_of([("transaction", Method::Transaction), ("table", Method::Table)]))]
    method: Option<Method>,
}

#[derive(clap::Args)]
pub struct Event {
    link: Label,
    /// A number from 1 to 255
    code: Code,
}

pub async fn pause(Pause { link, at_event }: Pause, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Pause { link, at_event }).await
}

pub async fn resume(Resume { link, method }: Resume, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Resume { link, method }).await
}

pub async fn event(Event { link, code }: Event, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Event { link, code }).await
}
