use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use syncline_common::Result;
use syncline_common::control::ToCoordinator;
use syncline_common::definition::Label;
use syncline_common::pg::quote::{join, one_line};
use syncline_common::supply::Waiting;

use crate::control::{Control, PATIENCE};
use crate::print::{self, json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the changes and events that wait in a link's import queue
    Show {
        /// May be left out where there is one link
        link: Option<Label>,
        /// Print a JSON object on each line
        #[arg(long)]
        json: bool,
        /// How many to print at most
        #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u32).range(1..=100_000))]
        limit: u32,
    },
}

pub async fn run(Command::Show { link, json, limit }: Command, folder: &Path) -> Result<()> {
    let mut control = Control::new(folder);
    let request = ToCoordinator::Waiting { link: control.link(link).await?, limit: limit as usize };
    let waiting: Vec<Waiting> = control.call(PATIENCE, &request).await?;
    waiting.iter().for_each(|entry| print::out(if json { object(entry) } else { line(entry) }));
    if waiting.len() == limit as usize {
        eprintln!("there may be more: raise --limit");
    }
    Ok(())
}

fn committed(entry: &Waiting) -> String {
    // The year 9999 is the last that can be printed.
    let micros = entry.unix_micros.clamp(0, 253_402_300_799_000_000);
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_micros(micros as u64)).to_string()
}

fn line(entry: &Waiting) -> String {
    let rows = join(entry.old.iter().chain(&entry.new), " -> ");
    let subject = entry.table.clone().or(entry.code.map(|code| code.to_string())).unwrap_or_default();
    one_line(format!("{} {} {} {subject} {rows}", entry.position, committed(entry), entry.operation).trim_end())
}

/// The rows are JSON already, and are not parsed again, which would round long numbers.
fn object(entry: &Waiting) -> String {
    let members = [
        ("position", Some(json(&entry.position))),
        ("committed", Some(json(&committed(entry)))),
        ("operation", Some(json(&entry.operation))),
        ("table", entry.table.as_ref().map(json)),
        ("code", entry.code.as_ref().map(json)),
        ("old", entry.old.clone()),
        ("new", entry.new.clone()),
    ];
    format!("{{{}}}", join(members.into_iter().filter_map(|(name, value)| Some(format!("\"{name}\":{}", value?))), ","))
}
