use std::path::Path;
use std::time::Duration;

use syncline_common::control::ToCoordinator;
use syncline_common::definition::Label;
use syncline_common::{Fault, Result};

use crate::control::Control;
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    /// The links to wait for [default: all that are not stopped]
    #[arg(value_name = "LINK")]
    links: Vec<Label>,
    /// How long to wait
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    let (mut control, request) = (Control::new(folder), ToCoordinator::Wait { links: options.links });
    if let Ok(outcome) = tokio::time::timeout(options.timeout, control.call(Duration::MAX, &request)).await {
        return outcome;
    }
    let setback = control.setback();
    let why = match tokio::time::timeout(Duration::from_millis(1500), control.status()).await {
        Ok(Ok(status)) => format!("\n{}", print::status(&status)),
        _ => format!(" {setback}"),
    };
    Err(Fault::Refused(format!("not caught up after {}:{why}", humantime::format_duration(options.timeout))))
}
