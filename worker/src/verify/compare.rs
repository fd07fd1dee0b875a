//! Comparing one unit: sums by bucket, then the hashes in the buckets that differ, then the keys of the rows that do.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::Result;
use syncline_common::codec::Malformed;
use syncline_common::pg::compare::{Query, Question, Selection};
use syncline_common::pg::{Sql, Wire, quote, snapshot};
use syncline_common::supply::verify::{Difference, TableReport, Verdict};
use syncline_common::supply::{Snapshot, ToAgent};
use syncline_common::transport::{Incoming, Stream};

use super::tally::{Hashes, Tally};
use super::unit::{Plan, Unit};
use crate::Shared;
use crate::apply::copy_text;
use crate::copy::load;

const BUCKET_BYTES: u64 = 64 << 10;
const MOST_BUCKETS: u64 = 4096;
pub const REPORTED_ROWS: usize = 1000;
const UNREADABLE: Malformed = Malformed("a comparison's answer is not as it was asked for");

/// One side's answer, a row at a time.
pub struct Answer<'a> {
    from: Origin<'a>,
    piece: String,
    at: usize,
}

enum Origin<'a> {
    Agent(&'a mut Incoming),
    Target(&'a mut Wire),
}

impl Answer<'_> {
    /// Must not be called again once it has returned None.
    async fn row(&mut self) -> Result<Option<Vec<Option<String>>>> {
        if self.at >= self.piece.len() {
            let next = match &mut self.from {
                Origin::Agent(agent) => load::piece(agent).await?,
                Origin::Target(wire) => wire.piece().await.map_err(snapshot::outdated)?,
            };
            let Some(next) = next else { return Ok(None) };
            (self.piece, self.at) = (String::from_utf8_lossy(&next).into_owned(), 0);
        }
        let line = self.piece[self.at..].split('\n').next().unwrap_or_default();
        self.at += line.len() + 1;
        Ok(Some(copy_text::values(line).map(|value| value.map(String::from)).collect()))
    }

    async fn hashes(&mut self) -> Result<Option<Hashes>> {
        Ok(self.row().await?.map(|row| number(&row, 0).and_then(|key| Ok((key, number(&row, 1)?)))).transpose()?)
    }

    /// The number of rows and the sum, by bucket.
    async fn sums(&mut self) -> Result<BTreeMap<u32, (u64, i128)>> {
        let mut sums = BTreeMap::new();
        while let Some(row) = self.row().await? {
            sums.insert(number(&row, 0)?, (number(&row, 1)?, number(&row, 2)?));
        }
        Ok(sums)
    }
}

fn number<T: std::str::FromStr>(row: &[Option<String>], at: usize) -> Result<T, Malformed> {
    row.get(at).and_then(|value| value.as_ref()?.parse().ok()).ok_or(UNREADABLE)
}

/// A session at each side's snapshot. After a fault it is of no more use.
pub struct Pair<'a> {
    agent: Stream,
    wire: Wire,
    exported: &'a str,
}

pub struct Outcome {
    pub report: TableReport,
    /// The rows that differ, unless they are too many.
    pub selection: Selection,
}

pub async fn questioned(shared: &Shared, source: &Snapshot) -> Result<Stream> {
    shared.open(ToAgent::Compare { snapshot: source.name.clone(), position: source.position }).await
}

impl<'a> Pair<'a> {
    pub async fn open(shared: &Shared, source: &Snapshot, exported: &'a str) -> Result<Self> {
        Ok(Self { agent: questioned(shared, source).await?, wire: shared.context.server()?.wire().await?, exported })
    }

    /// Sets both servers to work. Returns the source's answer and the target's.
    async fn ask(&mut self, unit: &Unit, plan: &Plan, query: Query) -> Result<[Answer<'_>; 2]> {
        let question = Question { tables: unit.ids(), comparison: plan.comparison.clone(), query };
        self.agent.outgoing.send(&question).await?;
        self.wire.run(&snapshot::begin_at(self.exported)).await.map_err(snapshot::outdated)?;
        let table = snapshot::open(&mut self.wire, plan.target.table.id).await?;
        let rows = format!("SELECT {} FROM {table} AS t WHERE {}", plan.values().join(", "), plan.share);
        let is_filtered =
            unit.feeders.iter().any(|table| table.mapped.as_ref().is_some_and(|mapped| mapped.filter.is_some()));
        self.wire.start(&plan.comparison.statements(&rows, &question.query, is_filtered)).await?;
        Ok([Origin::Agent(&mut self.agent.incoming), Origin::Target(&mut self.wire)].map(|from| Answer {
            from,
            piece: String::new(),
            at: 0,
        }))
    }

    /// It keeps the keys of up to `room` rows.
    pub async fn compare(&mut self, unit: &Unit, plan: &Plan, room: usize) -> Result<Outcome> {
        let mask = (unit.bytes / BUCKET_BYTES).clamp(1, MOST_BUCKETS).next_power_of_two() as u32 - 1;
        let [mut source, mut target] = self.ask(unit, plan, Query::Sums { mask }).await?;
        let (there, here) = tokio::try_join!(source.sums(), target.sums())?;
        let note = plan.caveat(unit);
        let [source_rows, target_rows] = [&there, &here].map(|sums| sums.values().map(|(rows, _)| rows).sum());
        let mut report = TableReport { source_rows, target_rows, ..unit.report(Verdict::Equal, note) };

        let buckets: Vec<u32> = (0..=mask).filter(|bucket| there.get(bucket) != here.get(bucket)).collect();
        let mut tally = Tally::new(room, plan.is_mixed);
        if !buckets.is_empty() {
            let [mut source, mut target] = self.ask(unit, plan, Query::Hashes { mask, buckets }).await?;
            let (mut there, mut here) = (source.hashes().await?, target.hashes().await?);
            while let done @ ([true, _] | [_, true]) = tally.step(there, here) {
                there = if done[0] { source.hashes().await? } else { there };
                here = if done[1] { target.hashes().await? } else { here };
                tokio::task::consume_budget().await;
            }
        }
        (report.missing, report.extra, report.altered, report.needs_copy) =
            (tally.missing, tally.extra, tally.altered, !tally.is_whole);
        if report.missing + report.extra + report.altered == 0 {
            return Ok(Outcome { report, selection: Selection::default() });
        }

        let hashes: Vec<i64> =
            tally.keys.keys().copied().take(if tally.is_whole { usize::MAX } else { REPORTED_ROWS }).collect();
        let names = plan.comparison.identifying().into_iter().map(|at| quote::shown(&plan.comparison.columns[at].name));
        let (names, mut rows, mut values) = (quote::join(names.take(20), ","), BTreeSet::new(), BTreeSet::new());
        for mut answer in self.ask(unit, plan, Query::Keys(Selection { hashes: hashes.clone(), values: None })).await? {
            while let Some(mut row) = answer.row().await? {
                let kind = *tally.keys.get(&number(&row, 0)?).ok_or(UNREADABLE)?;
                // Bytes that were no text cannot be looked up.
                values.insert(row.pop().flatten().filter(|value| !value.contains(char::REPLACEMENT_CHARACTER)));
                let key = format!("({names})={}", quote::one_line(&row.pop().flatten().unwrap_or_default()));
                rows.extend((rows.len() < REPORTED_ROWS).then_some(Difference { kind, key }));
            }
        }
        (report.verdict, report.rows) = (Verdict::Different, rows.into_iter().collect());
        Ok(Outcome { report, selection: Selection { hashes, values: values.into_iter().collect() } })
    }
}
