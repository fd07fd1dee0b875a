use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use syncline_common::Result;

use crate::control::Control;
use crate::print;

/// Moves to the top of the screen, and clears it.
pub const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, one line for each status
    #[arg(long)]
    json: bool,
    /// Print it again every second
    #[arg(long)]
    watch: bool,
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    use std::io::Write;
    let mut control = Control::new(folder);
    loop {
        let text = match control.status().await {
            Ok(status) if options.json => print::json(&status),
            Ok(status) => print::status(&status),
            Err(fault) if options.watch && fault.passes() && !options.json => format!("error: {fault}"),
            Err(fault) => return Err(fault),
        };
        let redraw = options.watch && !options.json && std::io::stdout().is_terminal();
        let printed = writeln!(std::io::stdout(), "{}{text}", if redraw { CLEAR } else { "" });
        if !options.watch || printed.is_err() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
