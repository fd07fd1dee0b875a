use std::path::Path;
use std::time::Duration;

use syncline_common::Result;
use syncline_common::control::ToCoordinator;
use syncline_common::identity::Role;

use crate::control::{Control, PATIENCE};
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    /// coordinator, agent, worker, admin or viewer
    role: Role,
    /// How long it can be used for
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    lifetime: Duration,
}

pub async fn run(Options { role, lifetime }: Options, folder: &Path) -> Result<()> {
    print::out(Control::new(folder).call::<String>(PATIENCE, &ToCoordinator::Token { role, lifetime }).await?);
    Ok(())
}
