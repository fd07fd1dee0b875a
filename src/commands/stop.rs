use std::path::Path;

use syncline_common::Result;
use syncline_common::control::Command;
use syncline_common::definition::Label;

use crate::control::Control;

#[derive(clap::Args)]
pub struct Options {
    /// The links to stop [default: all]
    #[arg(value_name = "LINK")]
    links: Vec<Label>,
}

pub async fn run(Options { links }: Options, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Stop { links }).await
}
