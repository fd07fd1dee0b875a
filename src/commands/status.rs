use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use syncline_common::Result;

use crate::control::Control;
use crate::print;
use crate::trends::Trends;

/// Moves to the top of the screen, and clears it.
pub const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, one line for each status
    #[arg(long)]
    json: bool,
    /// Print it again every second, with each link's recent rate and lag
    #[arg(long)]
    watch: bool,
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    let (mut control, mut trends) = (Control::new(folder), Trends::default());
    let redraws = options.watch && !options.json && std::io::stdout().is_terminal();
    loop {
        let (rows, columns) = console::Term::stdout().size();
        let text = match control.status().await {
            Ok(status) if options.json => print::json(&status),
            Ok(status) if options.watch => {
                trends.note(&status);
                print::status_with(&status, Some(&trends.table(columns.into())))
            }
            Ok(status) => print::status(&status),
            Err(fault) if options.watch && fault.passes() && !options.json => format!("error: {fault}"),
            Err(fault) => return Err(fault),
        };
        let text = if redraws { CLEAR.to_string() + &screenful(&text, rows.into(), columns.into()) } else { text };
        if writeln!(std::io::stdout(), "{text}").is_err() || !options.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Wraps long lines, and leaves out what would push the top off the screen. The last row is the cursor's.
fn screenful(text: &str, rows: usize, columns: usize) -> String {
    let wrapping = textwrap::Options::new(columns).subsequent_indent("    ");
    let mut lines = Vec::from_iter(text.lines().flat_map(|line| textwrap::wrap(line, &wrapping)));
    if lines.len() >= rows {
        lines.truncate(rows.saturating_sub(2));
        lines.push("... `syncline status` shows the rest".into());
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_that_fits_is_not_wrapped() {
        let line = format!("\x1b[36m{0}\x1b[0m  {0}", "▃".repeat(39));
        assert_eq!(screenful(&line, 24, 80), line);
    }
}
