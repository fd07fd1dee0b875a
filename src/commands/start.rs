use std::path::Path;

use syncline_common::Result;
use syncline_common::control::Command;
use syncline_common::definition::Label;
use syncline_common::pg::quote;

use crate::control::{Consent, Control};

#[derive(clap::Args)]
pub struct Options {
    /// The links to start [default: all]
    #[arg(value_name = "LINK")]
    links: Vec<Label>,
    /// Forget where they were, and copy their sources again
    #[arg(long)]
    init: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Options { links, init, consent }: Options, folder: &Path) -> Result<()> {
    if !init {
        return Control::new(folder).command(Command::Start { links }).await;
    }
    let which = if links.is_empty() { "every link".into() } else { quote::join(&links, ", ") };
    consent.obtain(&format!(
        "This discards the queues of {which}, empties the linked tables on the target, and copies them again."
    ))?;
    Control::new(folder).command(Command::Initialize { links }).await
}
