//! An agent's or a worker's metrics, which come from the reports that it also gives the leader.

use std::time::Duration;

use futures_util::future::BoxFuture;

use super::{Host, Service};
use crate::control::Assignment;
use crate::monitor::catalog::*;
use crate::monitor::{Monitored, Sheet};
use crate::report::{Extraction, Gear, Import, ON_ONE_DISK};
use crate::{Fault, Side, lock};

/// A leader calls twice a second, and this also outlasts an election.
const LEADER_PATIENCE: Duration = Duration::from_secs(10);

/// One side's report on a link.
pub trait Measurable {
    fn measure(&self, link: &Assignment, sheet: &Sheet);
}

impl Measurable for Extraction {
    fn measure(&self, link: &Assignment, sheet: &Sheet) {
        let labels = [("link", &*link.name)];
        sheet.set(&RETAINED, &labels, self.retained_bytes);
        sheet.set(&RETAINED_LIMIT, &labels, link.definition.max_source_wal.as_u64());
        sheet.set(&SINGLE_COPY, &labels, self.notes.iter().any(|note| note == ON_ONE_DISK));
        sheet.set_state(&GEAR, &labels, &[Gear::Stream, Gear::Ranges], self.gear);
    }
}

impl Measurable for Import {
    fn measure(&self, link: &Assignment, sheet: &Sheet) {
        let (labels, counts) = ([("link", &*link.name)], self.counts_here);
        let operations = ["insert", "update", "delete", "truncate"].into_iter();
        for (operation, count) in operations.zip([counts.inserts, counts.updates, counts.deletes, counts.truncates]) {
            sheet.set(&CHANGES_IMPORTED, &[labels[0], ("operation", operation)], count);
        }
        sheet.set(&TRANSACTIONS, &labels, counts.transactions);
        sheet.set(&SETTLED, &labels, counts.settled);
        sheet.set(&CONFLICT_WAITING, &labels, matches!(self.failure, Some(Fault::Conflict(_))));
        sheet.set(&REPLAYS, &labels, self.replays);
        sheet.set(&COPY_BYTES, &labels, self.copy.as_ref().map_or(0, |copy| copy.bytes));
        sheet.set(&COPY_DONE, &labels, self.copy.as_ref().map_or(0, |copy| copy.bytes_done));
    }
}

impl<S: Service> Monitored for Host<S> {
    fn measure<'a>(&'a self, sheet: &'a Sheet) -> BoxFuture<'a, ()> {
        self.member.measure(sheet);
        let links: Vec<_> = lock(&self.links).values().map(|placed| placed.running.clone()).collect();
        for running in links {
            let (link, queue) = (running.context.assignment(), lock(&running.context.queue).upgrade());
            let extent = queue.map(|queue| queue.extent());
            let kind = if S::SIDE == Side::Source { "extraction" } else { "import" };
            let labels = [("link", &*link.name), ("queue", kind)];
            sheet.set(&QUEUE_BYTES, &labels, extent.map(|extent| extent.bytes));
            sheet.set(&QUEUE_FULL, &labels, extent.map(|extent| extent.full));
            sheet.set(&QUEUE_LIMIT, &labels, link.definition.queue.limit.as_u64());
            running.service.report().measure(&link, sheet);
        }
        Box::pin(async {})
    }

    fn obstacle(&self) -> Option<&'static str> {
        lock(&self.called).is_none_or(|at| at.elapsed() > LEADER_PATIENCE).then_some("no leader calls this node")
    }
}
