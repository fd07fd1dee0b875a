//! One session on a target database, in which all of a group's members there are imported.
//!
//! A round's rows, positions and sync point share one transaction, and each position moves by compare-and-swap.
//! Whatever ends the conversation ends the session. A transaction that is not prepared then rolls back, and one that is
//! waits for the next conversation, which starts by giving it the outcome that Raft holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{select_all, try_join_all};
use syncline_common::codec::Malformed;
use syncline_common::control::{Assignment, Order};
use syncline_common::definition::group::GlobalId;
use syncline_common::definition::import::Action;
use syncline_common::pg::{Wire, catalog, quote};
use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::report::{Counts, LinkState};
use syncline_common::round::{Answer, Ask, ByMember, Cut, Ledger, Membership};
use syncline_common::{Fault, Result, failpoint};
use tokio::sync::mpsc;

use super::survey::Survey;
use super::{member, prepared};
use crate::apply::grouping::Share;
use crate::apply::{Applier, Bounds, Connection, Policy};
use crate::import::{IDLE_PROGRESS_BYTES, behind, groups};
use crate::schema::Manner;
use crate::target::stored::Stored;
use crate::{Shared, copy};

const OUT_OF_TURN: Malformed = Malformed("a group's manager spoke out of turn");
/// While members get ready, a transaction that a deposed manager has had prepared could hold them up.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(1);

struct Talk {
    asks: mpsc::Receiver<Ask>,
    answers: mpsc::Sender<Answer>,
}

impl Talk {
    /// May be cancelled.
    async fn hear(&mut self) -> Result<Ask> {
        self.asks.recv().await.ok_or_else(|| Fault::Restart("the manager has gone".into()))
    }

    async fn say(&self, answer: Answer) {
        let _ = self.answers.send(answer).await;
    }
}

pub async fn run(members: Vec<Arc<Shared>>, asks: mpsc::Receiver<Ask>, answers: mpsc::Sender<Answer>) -> Result<!> {
    let (mut talk, first) = (Talk { asks, answers }, &members[0].context);
    let (Ask::Settle(ledger), Some(group)) = (talk.hear().await?, first.assignment().group.clone()) else {
        return Err(OUT_OF_TURN.into());
    };
    for member in &members {
        member.gate.until_evicted(false).await;
    }
    let mut wire = first.server()?.wire().await?;
    for member in &members {
        member.context.lease().displace(&mut wire).await?;
    }
    prepared::resolve(&mut wire, &group.id, ledger).await?;
    for member in &members {
        if member::show(member, &mut wire).await?.position.is_some() {
            prepared::fence(&mut wire, &member.context.lease().link, &group.id, ledger).await?;
        }
    }
    talk.say(Answer::Settled { database: catalog::facts(&mut wire).await?.instance }).await;

    let Ask::Ready { global_id, two_phase, timed } = talk.hear().await? else { return Err(OUT_OF_TURN.into()) };
    if two_phase && let Some(unmet) = prepared::check_two_phase(&mut wire, 1).await? {
        return Err(Fault::Unmet(vec![unmet]));
    }
    let work = async {
        let stored = until_ready(&members, &mut wire, &group, ledger).await?;
        let (mut connection, mut tracks) = (Connection::new(wire).await?, Vec::new());
        for (member, stored) in members.iter().zip(stored) {
            tracks.push(Track::new(member, stored, &mut connection).await?);
        }
        talk.say(Answer::Ready { copied: tracks.iter().any(|track| track.copied) }).await;
        Site { group, global_id, two_phase, timed, connection, tracks }.serve(&mut talk).await
    };
    let failures = members
        .iter()
        .map(|member| Box::pin(async { member.context.failed().await.in_link(&member.context.assignment().name) }));
    tokio::select! {
        biased;
        (fault, ..) = select_all(failures) => Err(fault),
        _ = select_all(members.iter().map(|member| Box::pin(member.gate.until_evicted(true)))) => {
            Err(Fault::Restart("a command changes a member's records".into()))
        }
        outcome = work => outcome,
    }
}

/// Waits for every member's copy, and has the session work under their leases.
async fn until_ready(
    members: &[Arc<Shared>],
    wire: &mut Wire,
    group: &Membership,
    ledger: Ledger,
) -> Result<Vec<Stored>> {
    let mut all = Vec::new();
    for shared in members {
        let mut ready = shared.member.ready.subscribe();
        loop {
            if tokio::time::timeout(RESOLVE_INTERVAL, ready.wait_for(|ready| *ready)).await.is_err() {
                prepared::resolve(wire, &group.id, ledger).await?;
                continue;
            }
            let stored = member::show(shared, wire).await?;
            if !stored.needs_copy() {
                all.push(stored);
                break;
            }
            shared.member.ready.send_replace(false);
        }
        shared.context.lease().join(wire).await?;
    }
    Ok(all)
}

/// One member's import.
struct Track<'a> {
    shared: &'a Shared,
    link: Arc<Assignment>,
    queue: &'a Arc<Queue>,
    applier: Applier,
    /// What the target shows.
    cut: Cut,
    /// Whether a copy is ahead of that, or lacks its late steps.
    copied: bool,
    /// Whether it has import groups on record, from when it ran alone.
    has_import_groups: bool,
}

/// What one member has done in a round that is not yet committed.
#[derive(Default)]
struct Pending {
    cut: Cut,
    counts: Counts,
    replays: u64,
}

/// Has `status` look for lock waits, for as long as it lives.
struct Busy<'a>(&'a Shared);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.busy.clear());
    }
}

impl<'a> Track<'a> {
    async fn new(shared: &'a Shared, mut stored: Stored, connection: &mut Connection) -> Result<Self> {
        let (link, position) = (shared.context.assignment(), stored.position.unwrap_or_default());
        let held = behind::needed(&stored);
        shared.progress.send_modify(|progress| progress.held = held);
        let queue = shared.queue.get().expect("a member that is ready has its queue");
        let _ = queue.watch().wait_for(|extent| extent.covers(held.unwrap_or(position))).await;
        // It may have been copying a table when it joined the group.
        let policy = Policy::new(&link.definition.import, &[]);
        behind::catch_up(shared, connection, queue, &mut stored, Bounds { policy, ..Bounds::default() }).await?;
        shared.progress.send_modify(|progress| progress.held = None);
        let copied = !stored.steps.is_empty()
            || stored.sync_point.is_none()
            || stored.tables.values().any(|table| table.snapshot.is_none_or(|snapshot| snapshot > position));
        let mut applier = Applier::new(shared.context.lease(), stored.tables, queue.clone(), position)?;
        let has_import_groups = stored.grouping.is_some();
        applier.share(
            stored.grouping.take().map_or(Share::All, |grouping| Share::Rest(grouping.into(), stored.group_positions)),
        );
        let durable = applier.write(connection, "").await?;
        let track = Self {
            shared,
            link,
            queue,
            applier,
            cut: Cut { position, early: stored.early },
            copied,
            has_import_groups,
        };
        track.publish(durable);
        Ok(track)
    }

    fn publish(&self, durable: Durable) {
        self.queue.release(durable);
        self.shared.progress.send_modify(|progress| {
            (progress.applied, progress.durable) = (Some(durable.position()), durable);
            progress.state = if self.copied { LinkState::Copying } else { LinkState::Importing };
            progress.copy.take_if(|_| !self.copied);
        });
    }

    fn own<'b, T>(&self, by_member: &'b ByMember<T>) -> Result<&'b T, Malformed> {
        by_member.get(&self.link.name).ok_or(OUT_OF_TURN)
    }

    fn has_reached(&self, cut: &Cut) -> bool {
        self.applier.position() >= cut.reach()
    }

    /// Imports one batch of what the round covers. No cap applies, and no event has any effect.
    /// If it is `strict`, no conflict is settled, and a merge table has them as any other does.
    async fn batch(&mut self, connection: &mut Connection, pending: &mut Pending, strict: bool) -> Result<()> {
        let (link, _busy) = (self.shared.context.assignment(), Busy(self.shared));
        self.shared.progress.send_modify(|progress| progress.busy = [(None, Instant::now())].into());
        let settled = |(_, order): &(u64, Order)| {
            if let Order::Resolve(change, keep) = order { Some((*change, *keep)) } else { None }
        };
        let settlements: Vec<_> = link.orders.iter().rev().filter_map(settled).collect();
        let policy = if strict { Policy::default() } else { Policy::new(&link.definition.import, &settlements) };
        let (until, imported, within) = (Some(pending.cut.reach()), self.cut.early.clone(), Some(pending.cut.clone()));
        let manner = Manner { aside: Some(self.shared.context.clone()), ..Manner::of(&link.definition) };
        let bounds = Bounds { until, policy, imported, within, strict, manner, ..Bounds::default() };
        self.applier.ready().await?;
        let done = self.applier.batch(connection, &bounds, |_, _| String::new()).await?;
        pending.counts += done.counts;
        pending.replays += u64::from(done.replayed);
        self.copied |= done.remains.steps || self.applier.has_pending();
        if !done.remains.notes.is_empty() {
            self.shared.progress.send_modify(|progress| progress.add_notes(done.remains.notes));
        }
        Ok(())
    }

    fn blame(&self, fault: Fault) -> Fault {
        if !fault.passes() {
            self.shared.progress.send_modify(|progress| progress.failures = vec![fault.clone()]);
        }
        fault.without_rows().in_link(&self.link.name)
    }

    /// Statements that store a sync point. The batches have taken the position past the early branches.
    fn storing(&self, group: &Membership, round: u64, cut: &Cut) -> String {
        // A table that is yet to be copied may lack part of a global transaction, so readers are shown no sync point.
        let round = if self.applier.has_pending() { "NULL".into() } else { round.to_string() };
        let (link, group, early) =
            (quote::literal(&self.link.id), quote::literal(&group.group), quote::join(&cut.early, ","));
        let dissolve = if self.has_import_groups { groups::dissolve(&self.link.id) } else { String::new() };
        format!(
            "{dissolve} UPDATE syncline.target_links SET (position, early, control, sync_group, sync_point, synced_at) =
                ('{}', '{{{early}}}', NULL, {group}, {round}, clock_timestamp()) WHERE link = {link};",
            cut.position
        )
    }

    async fn committed(&mut self, round: u64, pending: Pending) -> Result<()> {
        self.applier.go_on_from(pending.cut.position, Share::All)?;
        (self.cut, self.has_import_groups) = (pending.cut, false);
        self.shared.progress.send_modify(|progress| {
            progress.committed(pending.counts);
            (progress.sync_point, progress.replays) =
                ((!self.applier.has_pending()).then_some(round), progress.replays + pending.replays);
        });
        if !self.applier.has_pending() && std::mem::take(&mut self.copied) {
            copy::finish(self.shared).await?;
        }
        self.publish(Durable::after_sync(self.cut.position));
        Ok(())
    }

    /// Waits until something is waiting beyond the cut, and returns whether it is a sync event. May be cancelled.
    async fn stirred(&self, by_changes: bool) -> bool {
        let (mut arrivals, position) = (self.shared.member.arrived.subscribe(), self.cut.position);
        let waits = |arrived: &member::Arrived| {
            // Progress with no changes in it is committed now and then, so that the slot moves on.
            let changes = arrived.change > position || arrived.anything.bytes_since(position) > IDLE_PROGRESS_BYTES;
            arrived.sync_event > position || (by_changes && changes)
        };
        arrivals.wait_for(waits).await.is_ok_and(|arrived| arrived.sync_event > position)
    }
}

struct Site<'a> {
    group: Membership,
    global_id: Option<GlobalId>,
    two_phase: bool,
    timed: bool,
    connection: Connection,
    tracks: Vec<Track<'a>>,
}

impl Site<'_> {
    async fn serve(mut self, talk: &mut Talk) -> Result<!> {
        loop {
            let (round, cuts) = self.until_cut(talk).await?;
            let mut passages = Vec::new();
            for Track { shared, link, cut: last, .. } in &self.tracks {
                // A cut that has risen past an exact limit is let through, and whoever set the limit tries again.
                let (next, shared) = (cuts.get(&link.name).ok_or(OUT_OF_TURN)?.position, *shared);
                passages.push(
                    shared
                        .gate
                        .pass(|limit| next <= limit.position || (limit.exact && last.position < limit.position))
                        .await,
                );
            }
            let pending = self.apply(round, &cuts).await?;
            failpoint::pass("applied").await;
            let id = quote::literal(&prepared::id(&self.group.id, round, &self.tracks[0].link.id));
            if self.two_phase {
                self.connection.end(&format!("PREPARE TRANSACTION {id}")).await?;
            }
            failpoint::pass("prepared").await;
            talk.say(Answer::Applied).await;
            let Ask::Commit = talk.hear().await? else { return Err(OUT_OF_TURN.into()) };
            failpoint::pass("committing").await;
            self.connection
                .end(&if self.two_phase { format!("COMMIT PREPARED {id}") } else { "COMMIT".into() })
                .await?;
            failpoint::pass("committed").await;
            let copies = self.tracks.iter().any(|track| track.applier.needs_copy());
            for (track, pending) in self.tracks.iter_mut().zip(pending) {
                track.committed(round, pending).await.map_err(|fault| fault.in_link(&track.link.name))?;
            }
            talk.say(Answer::Committed { copies }).await;
        }
    }

    /// Tells the manager what is waiting, and answers its questions until it has made the cut.
    async fn until_cut(&self, talk: &mut Talk) -> Result<(u64, ByMember<Cut>)> {
        // With no timer, the event that lets import go on may lie behind more changes than the queues' limit.
        let awaits_event = |track: &&Track| {
            !self.timed && track.link.definition.import.on_event.values().any(|action| *action == Action::Sync)
        };
        let _seeking: Vec<_> = self.tracks.iter().filter(awaits_event).map(|track| track.queue.seek()).collect();
        let mut told = None;
        loop {
            let stirs = self.tracks.iter().map(|track| Box::pin(track.stirred(self.timed && told.is_none())));
            let ask = tokio::select! {
                biased;
                ask = talk.hear() => ask?,
                (asked, ..) = select_all(stirs), if told != Some(true) => {
                    told = Some(asked);
                    talk.say(Answer::Waiting { asked }).await;
                    continue;
                }
            };
            talk.say(match ask {
                Ask::Tail(stretches) => {
                    Answer::Tail(self.survey(async |track, survey| survey.tail(track.own(&stretches)?).await).await?)
                }
                Ask::Head { until, wanted } => {
                    let head = async |track: &Track, survey: Survey| {
                        survey.head(&track.cut, *track.own(&until)?, &wanted, &track.link.definition.import).await
                    };
                    Answer::Head(self.survey(head).await?)
                }
                Ask::Apply { round, cuts } => return Ok((round, cuts)),
                _ => return Err(OUT_OF_TURN.into()),
            })
            .await;
        }
    }

    async fn survey<T>(&self, look: impl AsyncFn(&Track, Survey) -> Result<T>) -> Result<ByMember<T>> {
        let one = async |track: &Track| {
            let found = look(track, Survey { queue: track.queue, global_id: self.global_id.as_ref() }).await;
            Ok::<_, Fault>((track.link.name.clone(), found.map_err(|fault| fault.in_link(&track.link.name))?))
        };
        Ok(try_join_all(self.tracks.iter().map(one)).await?.into_iter().collect())
    }

    /// A row that moves between members which feed one table must leave before it arrives. So where a member meets a
    /// conflict there, the others go first, and it is settled or reported only once none can go on.
    async fn apply(&mut self, round: u64, cuts: &ByMember<Cut>) -> Result<Vec<Pending>> {
        let (mut all, mut fed) = (Vec::new(), BTreeMap::new());
        for (number, track) in self.tracks.iter().enumerate() {
            let cut = track.own(cuts)?.clone();
            if cut.position < track.cut.position {
                return Err(track.blame(Fault::Rewound { read: track.cut.position }));
            }
            all.push(Pending { cut, ..Pending::default() });
            for table in track.applier.stored_tables().values() {
                fed.entry(table.target)
                    .and_modify(|only: &mut Option<usize>| *only = only.filter(|only| *only == number))
                    .or_insert(Some(number));
            }
        }
        let (shares_tables, mut stalled) = (fed.values().any(Option::is_none), false);
        self.connection.begin().await?;
        while self.tracks.iter().zip(&all).any(|(track, pending)| !track.has_reached(&pending.cut)) {
            let mut moved = false;
            for (track, pending) in self.tracks.iter_mut().zip(&mut all) {
                while !track.has_reached(&pending.cut) {
                    let strict = shares_tables && !std::mem::take(&mut stalled);
                    match track.batch(&mut self.connection, pending, strict).await {
                        Err(Fault::Conflict(_)) if strict => break,
                        outcome => outcome.map_err(|fault| track.blame(fault))?,
                    }
                    moved = true;
                }
            }
            stalled = !moved;
        }
        let statements: String = self
            .tracks
            .iter()
            .zip(&all)
            .map(|(track, pending)| track.storing(&self.group, round, &pending.cut))
            .collect();
        self.connection.run(&statements).await.map(|()| all)
    }
}
