//! What people read. Styles show only on a terminal, and never with `NO_COLOR`.

use std::io::Write as _;

use bytesize::ByteSize;
use console::{Alignment, measure_text_width, pad_str, strip_ansi_codes, style};
use serde::Serialize;
use syncline_common::Fault;
use syncline_common::pg::quote;
use syncline_common::report::{CopyProgress, GroupStatus, ImportGroupStatus, LinkStatus, NodeStatus, Status};

/// A reader that has gone away, as `head` does, is no error.
pub fn out(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub fn fault(fault: &Fault) {
    let remedy = fault.remedy("LINK").map_or(String::new(), |remedy| format!("\nremedy: {remedy}"));
    // A fault may quote a status, which is styled for standard output.
    let (label, fault) = (style("error:").for_stderr().red().bold(), fault.to_string());
    let _ = writeln!(std::io::stderr(), "{label} {}{remedy}", strip_ansi_codes(&fault));
}

pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("Syncline's own types always encode")
}

/// The word that `--json` uses for a state.
pub fn word(value: &impl Serialize) -> String {
    json(value).trim_matches('"').into()
}

pub fn table<R: AsRef<[String]>>(
    header: impl IntoIterator<Item = &'static str>,
    rows: impl Iterator<Item = R>,
) -> String {
    let (header, rows) =
        (Vec::from_iter(header.into_iter().map(|name| style(name).bold().to_string())), Vec::from_iter(rows));
    let lines = || [&header[..]].into_iter().chain(rows.iter().map(R::as_ref));
    let widths = Vec::from_iter(
        (0..header.len()).map(|at| lines().map(|line| measure_text_width(&line[at])).fold(0, usize::max)),
    );
    let line = |cells: &[String]| {
        let padded = cells.iter().zip(&widths).map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None));
        quote::join(padded, "  ").trim_end().to_string()
    };
    quote::join(lines().map(line), "\n")
}

/// A state or a label, in the colour of how much it needs somebody's attention.
fn signal(word: &str) -> String {
    match word {
        "importing" | "running" | "up" | "leader" => style(word).green(),
        "failed" | "down" | "error" => style(word).red().bold(),
        "starting" | "copying" | "paused" | "settling" | "draining" | "learner" | "remedy" => style(word).yellow(),
        _ => style(word),
    }
    .to_string()
}

fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or("-".into(), show)
}

fn bytes(count: u64) -> String {
    ByteSize(count).display().iec().to_string()
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

pub fn copy(copy: &CopyProgress) -> String {
    match copy.tables {
        0 => copy.step.clone(),
        tables => format!(
            "{}: {} of {tables} tables, {} of {}",
            copy.step,
            copy.tables_done,
            bytes(copy.bytes_done),
            bytes(copy.bytes)
        ),
    }
}

pub fn import_group(group: &ImportGroupStatus) -> String {
    format!("{} {} at {}", group.name, if group.error.is_some() { "has failed" } else { "is" }, group.position)
}

pub fn nodes<'a>(nodes: impl Iterator<Item = &'a NodeStatus>, status: &Status) -> String {
    let row = |node: &NodeStatus| {
        let state = match node.up {
            _ if !node.role.is_node() => "-",
            false => "down",
            true if status.leader.as_ref() == Some(&node.name) => "leader",
            true if node.draining => "draining",
            true if node.role == syncline_common::identity::Role::Coordinator && !node.voter => "learner",
            true => "up",
        };
        let links = or_dash((node.links > 0).then_some(node.links), |links| links.to_string());
        [
            node.name.to_string(),
            node.role.to_string(),
            signal(state),
            or_dash(node.address.clone(), String::from),
            links,
        ]
    };
    table(["NODE", "ROLE", "STATE", "ADDRESS", "LINKS"], nodes.map(row))
}

pub fn status(status: &Status) -> String {
    status_with(status, None)
}

/// Trends go below the table of links, which then leaves out the method to make room for long names.
pub fn status_with(status: &Status, trends: Option<&str>) -> String {
    let up = status.nodes.iter().filter(|node| node.up).count();
    let mut text = match &status.leader {
        Some(leader) => format!("{up} of {} nodes are up, led by {leader}", status.nodes.len()),
        None => "no coordinator leads: links go on as they are placed, and commands must wait".into(),
    };
    if status.leader.is_some() && up < status.nodes.len() {
        text += &format!("\n\n{}", nodes(status.nodes.iter().filter(|node| !node.up), status));
    }
    if status.links.is_empty() {
        return text + "\n\nno link is defined";
    }
    let row = |link: &LinkStatus| {
        let method = trends.is_none().then(|| word(&link.method));
        let figures = [
            or_dash(link.lag_seconds, seconds),
            or_dash(link.lag_bytes, bytes),
            or_dash(link.retained_bytes, bytes),
            format!("{:.0}", link.changes_per_second),
            or_dash(link.slowest_stage, |stage| stage.word().into()),
        ];
        Vec::from_iter([link.name.to_string(), signal(&word(&link.state))].into_iter().chain(method).chain(figures))
    };
    let header = ["LINK", "STATE", "METHOD", "LAG", "BEHIND", "RETAINED", "CHANGES/S", "SLOWEST"].into_iter();
    text += "\n\n";
    text += &table(header.filter(|name| trends.is_none() || *name != "METHOD"), status.links.iter().map(row));
    text.extend(trends.map(|trends| format!("\n\n{trends}")));
    let row = |group: &GroupStatus| {
        [
            group.name.to_string(),
            signal(&word(&group.state)),
            or_dash(group.sync_point, |number| number.to_string()),
            or_dash(group.held_by.as_ref(), ToString::to_string),
            group.unmatched_branches.to_string(),
            quote::join(&group.links, " "),
        ]
    };
    if !status.groups.is_empty() {
        text += &format!(
            "\n\n{}",
            table(["GROUP", "STATE", "SYNC POINT", "HELD BY", "UNMATCHED", "LINKS"], status.groups.iter().map(row))
        );
    }
    for group in &status.groups {
        let held = group
            .held_by
            .as_ref()
            .zip(group.waiting_for.as_ref())
            .map(|(member, what)| format!("link {member}, for {what}"));
        let lines = [("waits on", held), ("error", group.error.clone()), ("remedy", group.remedy.clone())];
        let in_doubt = group
            .in_doubt
            .iter()
            .map(|branch| ("in doubt", Some(format!("{} on link {}", json(&branch.id), branch.link))));
        text += &details(&format!("group {}", group.name), lines.into_iter().chain(in_doubt), &group.notes);
    }
    for link in &status.links {
        let lines =
            [("copy", link.copy.as_ref().map(copy)), ("error", link.error.clone()), ("remedy", link.remedy.clone())];
        let groups = link.import_groups.iter().filter(|_| link.error.is_some());
        let groups = groups.map(|group| ("import group", Some(import_group(group))));
        text += &details(&link.name, lines.into_iter().chain(groups), &link.notes);
    }
    text
}

/// Labelled lines under a heading, or nothing if there are none.
fn details<'a>(heading: &str, lines: impl Iterator<Item = (&'a str, Option<String>)>, notes: &[String]) -> String {
    let lines =
        lines.filter_map(|(label, line)| Some((label, line?))).chain(notes.iter().map(|note| ("note", note.clone())));
    let text: String =
        lines.map(|(label, line)| format!("\n  {}: {}", signal(label), line.replace('\n', "\n  "))).collect();
    if text.is_empty() { text } else { format!("\n\n{heading}{text}") }
}
