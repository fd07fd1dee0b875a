use std::path::Path;

use syncline_common::Result;
use syncline_common::control::{Command, GroupCommand, Manner, When};
use syncline_common::definition::Label;

use crate::control::Control;

#[derive(clap::Args)]
pub struct Options {
    /// The links to stop [default: all]
    #[arg(value_name = "LINK")]
    links: Vec<Label>,
    /// Stop a synchronous group, at a sync point
    #[arg(long, conflicts_with = "links")]
    group: Option<Label>,
    /// After all that the source has committed; at the next event; after the present transaction; or at once
    #[arg(long, default_value = "drained", value_parser = super::one_of([
        ("drained", When::Drained),
        ("event", When::Event),
        ("immediate", When::Immediate),
        ("force", When::Force),
    ]))]
    when: When,
}

pub async fn run(Options { links, group, when }: Options, folder: &Path) -> Result<()> {
    let manner = Manner::of(when);
    let of_group = group.map(|group| Command::Group { group, command: GroupCommand::Stop(manner) });
    Control::new(folder).command(of_group.unwrap_or(Command::Stop { links, manner })).await
}
