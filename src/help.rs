//! Examples in `--help`, shell completions and man pages.

use std::path::Path;

use clap::builder::StyledStr;
use syncline_common::{Fault, Result};

/// Each is shown under the command that it runs, after what it is for.
const EXAMPLES: &[(&str, &str)] = &[
    ("Watch it work, with nothing to set up", "demo"),
    ("See what is missing", "check --source postgres://me@db1/shop --target postgres://me@db2/shop"),
    ("Get the fixes as a script", "check -f links.toml --sql"),
    ("Copy a database, then follow it", "run --source postgres://me@db1/shop --target postgres://me@db2/shop"),
    ("Run several links, with metrics on loopback", "run -f links.toml --metrics 9420"),
    ("Follow rates and lag", "status --watch"),
    ("Read it from a script", "status --json"),
    ("Return once the target has caught up", "wait orders --timeout 10m"),
    ("Start every link", "start"),
    ("Copy a source again from the start", "start orders --init"),
    ("Stop once all that is committed has arrived", "stop orders"),
    ("Stop a group after its present round", "stop --group bank --when immediate"),
    ("Hold the target still, from the next event on", "pause orders --at-event"),
    ("Catch up with parallel import groups", "resume orders --method table"),
    ("Mark this moment in the stream", "event orders 5"),
    ("Bring a group's targets to one consistent state", "sync bank"),
    ("See why import has stopped", "conflicts orders"),
    ("Let the source's row win", "resolve orders --keep source"),
    ("Compare the two sides", "verify orders"),
    ("Mend the rows that differ", "verify orders --repair"),
    ("Copy two tables again", "recopy orders public.items public.prices"),
    ("Hand over to the target, and keep a way back", "cutover orders --reverse"),
    ("Go back, unless draining takes over a second", "cutover orders-back --timeout 1s"),
    ("See the next ten changes", "queue show orders --limit 10"),
    ("Write the latest changes to a folder", "queue export orders --output /media/usb"),
    ("Take them in at the other site", "queue load orders-1.synq orders-2.synq"),
    ("Remove a link, and its slot", "drop orders"),
    ("See what a file would change", "apply -f links.toml --dry-run"),
    ("Print what is in force, as a file for `apply`", "definitions"),
    ("Found a cluster", "coordinator --init --name c1 --listen 10.0.0.1:7420"),
    ("Join it", "coordinator --name c2 --listen 10.0.0.2:7420 --join-file token"),
    ("Join a cluster", "agent --name a1 --listen 10.0.0.1:7421 --join-file token"),
    ("Join a cluster", "worker --name w1 --listen 10.0.0.2:7422 --join-file token"),
    ("Restart, with metrics", "worker --listen 10.0.0.2:7422 --metrics 10.0.0.2:9422"),
    ("Admit one worker, within ten minutes", "token worker --lifetime 10m"),
    ("Use what `syncline token viewer` printed", "login TOKEN --name support"),
    ("See who belongs to the cluster", "node list"),
    ("Empty a node before its upgrade", "node drain w1"),
    ("Let it take links again", "node drain w1 --cancel"),
    ("Retire a node", "node remove w1"),
    ("Go on from the last coordinator", "node recover --data-dir /var/lib/syncline-coordinator"),
    ("Print the script for Bash to load", "completions bash"),
    ("Copy one link's source again", "hdsstart -i -D orders"),
    ("Stop at the next event", "hdsstop -t event"),
    ("Switch to import by table", "hdsrfctl -d orders -m tbl"),
    ("Show one link's positions and counts", "hdsstate -d orders"),
    ("Load a queue file", "hdssamqin -d orders orders-1.synq"),
    ("Raise event 5", "hdeevent -d orders -n 5"),
];

/// Those that the top of the help shows.
const FIRST_STEPS: [&str; 3] = ["demo", "run --source", "status --watch"];

pub fn with_examples(command: clap::Command) -> clap::Command {
    let shown = examples(&command, |line| FIRST_STEPS.iter().any(|step| line.starts_with(step)));
    command.after_help(shown).mut_subcommands(|inner| with_own_examples(inner, ""))
}

fn with_own_examples(command: clap::Command, parent: &str) -> clap::Command {
    let words = format!("{parent}{} ", command.get_name());
    let shown = examples(&command, |line| format!("{line} ").starts_with(&words));
    command.after_help(shown).mut_subcommands(|inner| with_own_examples(inner, &words))
}

fn examples(command: &clap::Command, wanted: impl Fn(&str) -> bool) -> clap::builder::Resettable<StyledStr> {
    let (heading, literal) = (command.get_styles().get_header(), command.get_styles().get_literal());
    let show = |(purpose, line): &(&str, &str)| format!("\n  # {purpose}\n  {literal}syncline {line}{literal:#}");
    let lines: String = EXAMPLES.iter().filter(|(_, line)| wanted(line)).map(show).collect();
    (!lines.is_empty()).then(|| StyledStr::from(format!("{heading}Examples:{heading:#}{lines}"))).into()
}

pub fn completions(mut command: clap::Command, shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if its reader goes away.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "syncline", &mut script);
    crate::print::out(String::from_utf8_lossy(&script).trim_end());
    Ok(())
}

pub fn man_pages(command: clap::Command, folder: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command, folder));
    written.map_err(|error| Fault::Refused(format!("cannot write to {}: {error}", folder.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_is_accepted() {
        for (_, line) in EXAMPLES {
            let words = ["syncline"].into_iter().chain(line.split(' '));
            crate::command().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }

    #[test]
    fn every_command_has_an_example() {
        let mut waiting = vec![crate::command()];
        while let Some(command) = waiting.pop() {
            assert!(command.is_hide_set() || command.get_after_help().is_some(), "{command} has none");
            waiting.extend(command.get_subcommands().cloned());
        }
    }
}
