//! `conflicts` and `resolve`.

use std::path::Path;

use syncline_common::Result;
use syncline_common::conflict::{Conflict, Conflicts, Keep};
use syncline_common::control::{Command, ToCoordinator};
use syncline_common::definition::Label;
use syncline_common::pg::quote::one_line;

use super::one_of;
use crate::control::{Control, PATIENCE};
use crate::print;

#[derive(clap::Args)]
pub struct Options {
    link: Label,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Resolve {
    link: Label,
    /// Whose row to keep. The other is recorded in syncline.conflicts on the target
    #[arg(long, value_parser = one_of([("source", Keep::Source), ("target", Keep::Target)]))]
    keep: Keep,
    /// Accepted for scripts: nothing is discarded, so nothing is asked
    #[arg(long, short, hide = true)]
    yes: bool,
}

fn rows(conflict: &Conflict) -> String {
    let target = conflict
        .target_rows
        .as_deref()
        .map(|rows| rows.strip_prefix('[').and_then(|rows| rows.strip_suffix(']')).unwrap_or(rows));
    let sides = [
        ("source", conflict.source_row.as_deref()),
        ("target", target.map(|rows| if rows.is_empty() { "no row" } else { rows })),
    ];
    sides.into_iter().filter_map(|(side, row)| Some(format!("\n  {side}: {}", one_line(row?)))).collect()
}

pub async fn run(Options { link, json }: Options, folder: &Path) -> Result<()> {
    let conflicts: Conflicts =
        Control::new(folder).call(PATIENCE, &ToCoordinator::Conflicts { link: link.clone() }).await?;
    if json {
        print::out(print::json(&conflicts));
        return Ok(());
    }
    for (conflict, kept) in &conflicts.settled {
        print::out(format_args!("settled for the {}: {conflict}{}\n", print::word(kept), rows(conflict)));
    }
    for conflict in &conflicts.waiting {
        print::out(format_args!("import has stopped at {conflict}{}\n", rows(conflict)));
    }
    print::out(match conflicts.waiting.is_empty() {
        true => format!("no conflict holds link {link} up"),
        false => format!("settle it with `syncline resolve {link} --keep source|target`"),
    });
    Ok(())
}

pub async fn resolve(Resolve { link, keep, yes: _ }: Resolve, folder: &Path) -> Result<()> {
    Control::new(folder).command(Command::Resolve { link, keep }).await
}
