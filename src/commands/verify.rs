use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use syncline_common::codec::Malformed;
use syncline_common::control::{Command, GroupCommand};
use syncline_common::definition::Label;
use syncline_common::report::LinkState;
use syncline_common::supply::ToWorker;
use syncline_common::supply::verify::{Report, TableReport, Told, Verdict};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Result, Side};

use crate::control::{Consent, Control};
use crate::logging::BARS;
use crate::print;

const PRINTED_ROWS: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    link: Label,
    /// Show the rows that differ, then give the target the source's
    #[arg(long)]
    repair: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Options { link, repair, json, consent }: Options, folder: &Path) -> Result<()> {
    super::holding(folder, async |control| {
        let (report, mut worker) = compare(control, &link, repair).await?;
        print::out(if json { print::json(&report) } else { text(&report) });
        let failed = report.standing == Some(LinkState::Failed);
        if !repair || !(failed || report.count(Verdict::Different) > 0) {
            return judge(&report, &link);
        } else if let Some(state) = report.standing.filter(|_| !failed) {
            let state = print::word(&state);
            return Err(Fault::Refused(format!(
                "link {link} is {state}, so its target may only be behind: let it import first"
            )));
        }
        let going_on = if failed { " The link then goes on from there." } else { "" };
        consent
            .obtain_meanwhile(format!(
                "This gives the target the source's rows in place of those that differ.{going_on}"
            ))
            .await?;
        worker.outgoing.send(&()).await?;
        listen(control, &link, &mut worker).await?;
        control.retry(&link).await?;
        match report.tables.iter().any(|table| table.needs_copy) {
            true => eprintln!(
                "repaired, apart from the tables that are now being copied: `syncline wait {link}` waits for those"
            ),
            false if report.count(Verdict::Unknown) > 0 => {
                eprintln!("repaired, apart from the tables that were not compared")
            }
            false => eprintln!("repaired"),
        }
        let unknown = report.tables.into_iter().filter(|table| table.verdict == Verdict::Unknown).collect();
        judge(&Report { tables: unknown, ..report }, &link)
    })
    .await
}

/// The stream goes on to a repair, if one was asked for.
pub async fn compare(control: &mut Control, link: &Label, repairs: bool) -> Result<(Report, Stream)> {
    let mut worker = control.open(link, Side::Target, ToWorker::Verify { seed: rand::random(), repairs }).await?;
    let report = listen(control, link, &mut worker).await?.ok_or(Malformed("a comparison ended with no report"))?;
    Ok((report, worker))
}

/// Shows the worker's progress up to the end of a comparison, which it returns, or of a repair.
async fn listen(control: &mut Control, link: &Label, worker: &mut Stream) -> Result<Option<Report>> {
    let style = ProgressStyle::with_template("{spinner} [{bar:20}] {percent:>3}% {elapsed} {wide_msg}")
        .expect("the template is valid");
    let bar =
        BARS.add(ProgressBar::new(1).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear));
    bar.enable_steady_tick(Duration::from_millis(200));
    loop {
        match worker.incoming.receive().await? {
            Told::Step(step) => bar.set_message(step),
            Told::NeedsRound => {
                if let Some(group) = control.link_status(link).await?.group {
                    control.command(Command::Group { group, command: GroupCommand::Sync }).await?;
                }
            }
            Told::Progress { bytes, bytes_done } => bar.update(|state| {
                state.set_len(bytes.max(1));
                state.set_pos(bytes_done);
            }),
            Told::Compared(report) => return Ok(Some(report)),
            Told::Repaired => return Ok(None),
        }
    }
}

pub fn judge(report: &Report, link: &Label) -> Result<()> {
    match (report.count(Verdict::Different), report.count(Verdict::Unknown)) {
        (0, 0) => Ok(()),
        (0, _) => Err(Fault::Refused("not every table could be compared".into())),
        _ if matches!(report.standing, Some(LinkState::Paused | LinkState::Stopped)) => {
            Err(Fault::Refused("the sides differ".into()))
        }
        _ => Err(Fault::Refused(format!("the sides differ: `syncline verify {link} --repair` mends the target"))),
    }
}

fn counted(count: u64, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

fn table(table: &TableReport) -> String {
    let TableReport { table: name, altered, missing, extra, source_rows, .. } = table;
    let note = table.note.as_deref().unwrap_or_default();
    match table.verdict {
        Verdict::Equal if table.note.is_none() => String::new(),
        Verdict::Equal => format!("{name}: equal; {note}\n"),
        Verdict::Skipped => format!("{name}: skipped, since {note}\n"),
        Verdict::Unknown => format!("{name}: not compared: {note}\n"),
        Verdict::Different => {
            let rows =
                table.rows.iter().take(PRINTED_ROWS).map(|row| format!("  {:7} {}\n", print::word(&row.kind), row.key));
            let more = match (table.needs_copy, altered + missing + extra > PRINTED_ROWS as u64) {
                (true, _) => "  and so many more that a repair copies the table again\n",
                (_, true) => "  and more\n",
                _ => "",
            };
            format!(
                "{name}: {altered} altered, {missing} missing and {extra} extra, of {}\n{}{more}",
                counted(*source_rows, "row"),
                rows.collect::<String>()
            )
        }
    }
}

pub fn text(report: &Report) -> String {
    let standing = report
        .standing
        .map(|state| format!("the link's state is {}, so its target was compared as it stands\n", print::word(&state)));
    let equal = || report.tables.iter().filter(|table| table.verdict == Verdict::Equal);
    format!(
        "{}{}equal at {}: {} of {}, with {}",
        report.tables.iter().map(table).collect::<String>(),
        standing.unwrap_or_default(),
        report.position,
        equal().count(),
        counted(report.tables.len() as u64, "table"),
        counted(equal().map(|table| table.source_rows).sum(), "row")
    )
}
