pub mod files;

use std::path::Path;

use syncline_common::control::ToCoordinator;
use syncline_common::definition::Label;
use syncline_common::pg::quote::{join, one_line};
use syncline_common::supply::Waiting;
use syncline_common::{Result, time_text};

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
    /// Write the changes since the last export to a queue file, with a copy of each table that has had none
    Export(files::Export),
    /// Load queue files, in whatever order they are given
    Load(files::Load),
}

pub async fn run(command: Command, folder: &Path) -> Result<()> {
    match command {
        Command::Show { link, json, limit } => show(link, json, limit, folder).await,
        Command::Export(options) => files::export(options, folder).await,
        Command::Load(options) => files::load(options, folder).await,
    }
}

async fn show(link: Option<Label>, json: bool, limit: u32, folder: &Path) -> Result<()> {
    let mut control = Control::new(folder);
    let request = ToCoordinator::Waiting { link: control.link(link).await?, limit: limit as usize };
    let waiting: Vec<Waiting> = control.call(PATIENCE, &request).await?;
    waiting.iter().for_each(|entry| print::out(if json { object(entry) } else { line(entry) }));
    if waiting.len() == limit as usize {
        eprintln!("there may be more: raise --limit");
    }
    Ok(())
}

fn line(entry: &Waiting) -> String {
    let rows = join(entry.old.iter().chain(&entry.new), " -> ");
    let subject = entry.table.clone().or(entry.code.map(|code| code.to_string())).unwrap_or_default();
    one_line(
        format!("{} {} {} {subject} {rows}", entry.position, time_text(entry.unix_micros), entry.operation).trim_end(),
    )
}

/// The rows are JSON already, and are not parsed again, which would round long numbers.
fn object(entry: &Waiting) -> String {
    let members = [
        ("position", Some(json(&entry.position))),
        ("committed", Some(json(&time_text(entry.unix_micros)))),
        ("operation", Some(json(&entry.operation))),
        ("table", entry.table.as_ref().map(json)),
        ("code", entry.code.as_ref().map(json)),
        ("old", entry.old.clone()),
        ("new", entry.new.clone()),
    ];
    format!("{{{}}}", join(members.into_iter().filter_map(|(name, value)| Some(format!("\"{name}\":{}", value?))), ","))
}
