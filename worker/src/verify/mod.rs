//! `verify`: both sides are compared at one position, each hashing its own rows.

mod compare;
mod pin;
mod repair;
mod tally;
mod unit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use futures_util::future::try_join_all;
use syncline_common::backoff::Backoff;
use syncline_common::pg::compare::Selection;
use syncline_common::report::LinkState;
use syncline_common::supply::verify::{Report, Told, Verdict};
use syncline_common::transport::{Incoming, Stream};
use syncline_common::{Fault, Result, failpoint, lock};
use tokio::sync::mpsc;

use self::compare::{Outcome, Pair};
use self::pin::{Pinned, Purpose};
use self::unit::Unit;
use crate::{Shared, copy};

/// How often snapshots are taken for a table that keeps being rewritten, and tried for until import rests at one.
const COMPARISONS: usize = 4;
const PINS: usize = 12;
/// Past this many differing rows in a table, or in all, a repair copies the table again.
const KEPT_ROWS: usize = 100_000;
const KEPT_ROWS_IN_ALL: usize = 1_000_000;

struct Voice(mpsc::UnboundedSender<Told>);

impl Voice {
    fn tell(&self, told: Told) {
        // The work is cancelled once nobody listens.
        let _ = self.0.send(told);
    }

    fn step(&self, step: &str) {
        self.tell(Told::Step(step.into()));
    }
}

pub async fn serve(
    shared: &Shared,
    seed: i64,
    repairs: bool,
    Stream { incoming, outgoing }: &mut Stream,
) -> Result<()> {
    let (voice, mut told) = mpsc::unbounded_channel();
    let pass_on = async {
        while let Some(told) = told.recv().await {
            outgoing.send(&told).await?;
        }
        Ok(())
    };
    let (outcome, sent) = tokio::join!(run(shared, Voice(voice), seed, repairs, incoming), pass_on);
    outcome.and(sent)
}

async fn run(shared: &Shared, voice: Voice, seed: i64, repairs: bool, incoming: &mut Incoming) -> Result<()> {
    let purpose = if repairs { Purpose::CompareForRepair } else { Purpose::Compare };
    let (mut found, mut attempts) = (BTreeMap::<String, (Unit, Outcome)>::new(), 1..);
    let pinned = loop {
        let (pinned, mut units) = pin(shared, &voice, purpose, seed).await?;
        let names: BTreeSet<String> = units.iter().map(|unit| unit.name.clone()).collect();
        // Only what an earlier snapshot could not serve is compared again, unless this one is to serve a repair too.
        found.retain(|name, (_, outcome)| {
            names.contains(name) && outcome.report.verdict != Verdict::Unknown && pinned.hold.is_none()
        });
        units.retain(|unit| !found.contains_key(&unit.name));
        failpoint::pass("pinned").await;
        found.extend(
            compare_all(shared, &voice, &pinned, units).await?.into_iter().map(|one| (one.0.name.clone(), one)),
        );
        let may_pass = |(unit, outcome): &(Unit, Outcome)| {
            outcome.report.verdict == Verdict::Unknown && (unit.plan.is_ok() || pinned.standing.is_none())
        };
        if !found.values().any(may_pass) || attempts.next() >= Some(COMPARISONS) {
            break pinned;
        }
    };
    let (tables, standing) = (found.values().map(|(_, outcome)| outcome.report.clone()).collect(), pinned.standing);
    voice.tell(Told::Compared(Report { position: pinned.source.position, standing, tables }));
    let (kept, mut found) = (pinned.hold.is_some().then_some(pinned), found.into_values().collect::<Vec<_>>());
    if !repairs {
        return Ok(());
    }

    incoming.receive::<()>().await?;
    let pinned = match kept {
        Some(pinned) => pinned,
        None => {
            let (pinned, units) = pin(shared, &voice, Purpose::Repair, seed).await?;
            let plans: BTreeMap<_, _> = units
                .iter()
                .filter_map(|unit| Some((&unit.name, (unit.ids(), &unit.plan.as_ref().ok()?.comparison))))
                .collect();
            found.retain(|(_, outcome)| outcome.report.verdict == Verdict::Different);
            let is_same = |(unit, _): &(Unit, Outcome)| {
                unit.plan.as_ref().is_ok_and(|plan| plans.get(&unit.name) == Some(&(unit.ids(), &plan.comparison)))
            };
            if standing.or(pinned.standing).is_some() || !found.iter().all(is_same) {
                return Err(Fault::Refused(
                    "nothing was repaired, since import or a table has changed meanwhile: try again".into(),
                ));
            }
            pinned
        }
    };
    voice.step("repairing");
    repair::run(shared, pinned, &found).await?;
    voice.tell(Told::Repaired);
    Ok(())
}

async fn pin<'a>(shared: &'a Shared, voice: &Voice, purpose: Purpose, seed: i64) -> Result<(Pinned<'a>, Vec<Unit>)> {
    let (link, mut backoff, mut attempts) = (shared.context.assignment(), Backoff::default(), 1..);
    loop {
        match shared.with_agent(pin::take(shared, voice, purpose)).await {
            Err(fault) if fault.passes() && attempts.next() < Some(PINS) => backoff.pause().await,
            Err(fault) => return Err(fault),
            Ok(mut pinned) => {
                let is_copying = pinned.standing.is_none() && shared.progress.borrow().state == LinkState::Copying;
                if !is_copying || attempts.next() >= Some(PINS) {
                    return unit::list(&mut pinned, (&link.id, &link.definition), seed)
                        .await
                        .map(|units| (pinned, units));
                }
            }
        }
    }
}

/// Compares side by side, the largest first.
async fn compare_all(
    shared: &Shared,
    voice: &Voice,
    pinned: &Pinned<'_>,
    mut units: Vec<Unit>,
) -> Result<Vec<(Unit, Outcome)>> {
    units.sort_by_key(|unit| unit.bytes);
    let (bytes, streams) = (units.iter().map(|unit| unit.bytes).sum(), copy::streams().min(units.len()));
    let (units, done, kept) = (Mutex::new(units), AtomicU64::new(0), AtomicUsize::new(0));
    let (source, exported) = (&pinned.source, &pinned.exported);
    voice.step("comparing");
    voice.tell(Told::Progress { bytes, bytes_done: 0 });
    let stream = async || {
        let (mut idle, mut found) = (None, Vec::new());
        while let Some(unit) = { lock(&units).pop() } {
            let without = |verdict, note: String| Outcome {
                report: unit.report(verdict, Some(note)),
                selection: Selection::default(),
            };
            let outcome = match &unit.plan {
                Err((verdict, note)) => without(*verdict, note.to_string()),
                Ok(plan) => {
                    let mut pair = match idle.take() {
                        Some(pair) => pair,
                        None => Pair::open(shared, source, exported).await?,
                    };
                    let room =
                        KEPT_ROWS_IN_ALL.saturating_sub(kept.load(Relaxed)).clamp(compare::REPORTED_ROWS, KEPT_ROWS);
                    match pair.compare(&unit, plan, room).await {
                        Ok(outcome) => {
                            idle = Some(pair);
                            outcome
                        }
                        Err(fault @ (Fault::Restart(_) | Fault::Database { .. })) => {
                            without(Verdict::Unknown, fault.to_string())
                        }
                        Err(fault) => return Err(fault),
                    }
                }
            };
            kept.fetch_add(outcome.selection.hashes.len(), Relaxed);
            voice.tell(Told::Progress { bytes, bytes_done: done.fetch_add(unit.bytes, Relaxed) + unit.bytes });
            found.push((unit, outcome));
        }
        Ok(found)
    };
    Ok(try_join_all((0..streams).map(|_| stream()).collect::<Vec<_>>()).await?.into_iter().flatten().collect())
}
