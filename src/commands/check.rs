use syncline_common::definition::{Label, Link};
use syncline_common::pg::quote;
use syncline_common::{Fault, Result, Side};

use crate::preflight::{self, Findings, Known};
use crate::print;

#[derive(clap::Args)]
#[group(id = "check")]
pub struct Options {
    #[command(flatten)]
    links: super::run::Options,
    /// Print the fixes as one psql script, for a superuser to review and run
    #[arg(long)]
    sql: bool,
    /// Also check the way back, for `cutover --reverse`
    #[arg(long)]
    reverse: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let (mut problems, mut unchecked, mut misdefined, files) = (0, 0, false, options.links.files());
    if options.sql {
        print::out(
            "-- Run this with psql, as a superuser, on the source and on the target. Each runs only its own part.",
        );
    }
    let mut definitions = options.links.definitions()?;
    let reversible = definitions
        .links
        .iter()
        .filter(|(_, link)| options.reverse && !link.source.is_files() && !link.target.is_files());
    // Its tables are those that the link is yet to make.
    let back = |(name, link): (&Label, &Link)| {
        Some((format!("{name}-back").parse().ok()?, Link { tables: None, exclude: Vec::new(), ..link.reversed() }))
    };
    definitions.links.extend(reversible.filter_map(back).collect::<Vec<_>>());
    let of_groups = preflight::check_groups(&definitions).await;
    for name in definitions.links.keys() {
        let mut findings = preflight::check(&definitions, name, Known::ByBothSides, files.routines.as_deref()).await;
        preflight::locate(&mut findings.unmet, files.definitions.as_deref(), name);
        misdefined |= findings.unmet.iter().any(|unmet| unmet.place.is_some());
        findings.unmet.extend(of_groups.iter().filter(|(member, _)| member == name).map(|(_, unmet)| unmet.clone()));
        (problems, unchecked) = (problems + findings.unmet.len(), unchecked + findings.faults.len());
        findings.faults.iter().for_each(|fault| print::fault(&fault.clone().in_link(name)));
        print::out(if options.sql { script(name, &findings) } else { report(name, &findings) });
    }
    match (problems, unchecked) {
        (0, 0) => Ok(()),
        _ if misdefined => Err(Fault::Usage("the definitions do not fit the tables".into())),
        (_, 0) if options.sql => Ok(()),
        (1, 0) => Err(Fault::Refused("1 prerequisite is not met".into())),
        (_, 0) => Err(Fault::Refused(format!("{problems} prerequisites are not met"))),
        _ => Err(Fault::Refused("not every database could be checked".into())),
    }
}

fn report(name: &str, findings: &Findings) -> String {
    let verdict = match findings.faults.len() + findings.unmet.len() {
        0 => format!("ready, with {} table{}", findings.tables, if findings.tables == 1 { "" } else { "s" }),
        _ => "not ready".into(),
    };
    let lines = findings
        .unmet
        .iter()
        .map(ToString::to_string)
        .chain(findings.notes.iter().map(|note| format!("note: {note}")))
        .chain(findings.wishes.iter().map(|wish| format!("note: {wish}")));
    format!("link {name}: {verdict}{}", lines.map(|line| format!("\n  {line}")).collect::<String>())
}

fn script(name: &str, findings: &Findings) -> String {
    let comment = |text: &str| format!("-- {}\n", quote::one_line(text));
    let mut script = String::new();
    for side in [Side::Source, Side::Target] {
        let mut part = String::new();
        for unmet in findings.unmet.iter().chain(&findings.wishes).filter(|unmet| unmet.side == side) {
            part += &comment(&unmet.problem);
            part.extend(unmet.sql.iter().map(|sql| format!("{sql}\n")));
            part.extend(unmet.advice.iter().flat_map(|advice| advice.lines()).map(comment));
        }
        script += &format!("\n-- Link {name}, {side}{}\n", if part.is_empty() { ": nothing to do" } else { "" });
        if let Some(is_here) = findings.is_here.get(side as usize).cloned().flatten().filter(|_| !part.is_empty()) {
            script += &format!("SELECT {is_here} AS here \\gset\n\\if :here\n{part}\\endif\n");
        }
    }
    script.trim_end().into()
}
