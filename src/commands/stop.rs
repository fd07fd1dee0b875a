use std::path::Path;

use syncline_common::Result;
use syncline_common::control::{Command, When};
use syncline_common::definition::Label;

use crate::control::Control;

#[derive(clap::Args)]
pub struct Options {
    /// The links to stop [default: all]
    #[arg(value_name = "LINK")]
    links: Vec<Label>,
    /// After all that the source has committed; at the next event; after the present transaction; or at once
    #[arg(long, default_value = "drained", value_parser = super::one_of([
        ("drained", When::Drained),
        ("event", When::Event),
        ("immediate", When::Immediate),
        ("force", When::Force),
    ]))]
    when: When,
}

pub async fn run(Options { links, when }: Options, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Stop { links, when, reception: None }).await
}
