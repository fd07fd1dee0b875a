use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use syncline_common::control::{Command, ToCoordinator};
use syncline_common::definition::{Definitions, Label, Link, settings};
use syncline_common::{Fault, Result, Side};

use crate::control::{Control, PATIENCE};
use crate::local::LocalCluster;
use crate::{preflight, print};

#[derive(clap::Args)]
pub struct Options {
    /// The definition file
    #[arg(long, short)]
    file: PathBuf,
    /// Only show the difference
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    let definitions = Definitions::read(&options.file)?;
    for (name, link) in &definitions.links {
        if let Some(side) =
            [Side::Source, Side::Target].into_iter().find(|side| link.database(*side).password.is_some())
        {
            let remedy = "write ${VARIABLE} in its place, or use .pgpass on the nodes";
            return Err(Fault::Usage(format!(
                "the {side} of link {name} holds a password, which a cluster never stores: {remedy}"
            )));
        }
    }
    if !options.dry_run && LocalCluster::made(folder)? {
        return Err(Fault::Refused(
            "this data folder is served by `syncline run`: start that again with the new file".into(),
        ));
    }
    let mut control = Control::new(folder);
    let stored: Definitions = control.call(PATIENCE, &ToCoordinator::Definitions).await?;
    let has_new_rules =
        |(name, link): &(&Label, &Link)| !link.rules.is_empty() && stored.links.get(*name) != Some(link);
    for (name, link) in definitions.links.iter().filter(has_new_rules) {
        match control.call(PATIENCE, &ToCoordinator::Examine { name: name.clone(), link: link.clone().into() }).await {
            Ok(unmet) => preflight::refuse_rules(unmet, Some(&options.file), name)?,
            Err(fault) => tracing::warn!(link = %name, %fault, "its tables are checked only once it starts"),
        }
    }
    print::out(difference(&stored, &definitions));
    if options.dry_run { Ok(()) } else { control.command(Command::Apply(definitions)).await }
}

pub async fn print_stored(folder: &Path) -> Result<()> {
    let definitions: Definitions = Control::new(folder).call(PATIENCE, &ToCoordinator::Definitions).await?;
    print::out(definitions.to_toml().trim_end());
    Ok(())
}

fn difference(stored: &Definitions, wanted: &Definitions) -> String {
    let lines = [
        differing("link", "", &stored.links, &wanted.links),
        differing("group", "--group ", &stored.groups, &wanted.groups),
    ]
    .concat();
    if lines.is_empty() { "nothing changes".into() } else { lines.join("\n") }
}

/// `option` is how `drop` is told that it is of this kind.
fn differing<T: Serialize>(
    kind: &str,
    option: &str,
    stored: &BTreeMap<Label, T>,
    wanted: &BTreeMap<Label, T>,
) -> Vec<String> {
    let mut lines = Vec::new();
    for name in BTreeSet::from_iter(stored.keys().chain(wanted.keys())) {
        let (before, after) = match (stored.get(name).map(settings), wanted.get(name).map(settings)) {
            (before, after) if before == after => continue,
            (_, None) => {
                lines.push(format!("{kind} {name} is not in the file, and stays until `syncline drop {option}{name}`"));
                continue;
            }
            (before, Some(after)) => {
                lines.push(format!("{kind} {name} {}", if before.is_some() { "changes" } else { "is new" }));
                (before.unwrap_or_default(), after)
            }
        };
        lines.extend(before.iter().filter(|line| !after.contains(line)).map(|line| format!("  - {line}")));
        lines.extend(after.iter().filter(|line| !before.contains(line)).map(|line| format!("  + {line}")));
    }
    lines
}
