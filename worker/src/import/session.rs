//! One connection to the target: take the lease, obey the orders, copy what is missing, then import.

use std::sync::Arc;
use std::time::{Duration, Instant};

use syncline_common::control::{Assignment, ToCoordinator};
use syncline_common::definition::Ddl;
use syncline_common::definition::import::{Action, Code, Import, Method};
use syncline_common::pg::{Sql, quote, to_json};
use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::report::{Counts, LinkState};
use syncline_common::{Fault, Position, Result, Side, lock, unix_seconds};
use tokio_util::sync::CancellationToken;

use super::Rest;
use super::behind;
use super::control::{Control, Mode, Now};
use super::groups::{self, Crew, Formed};
use super::lookahead::{self, Restart};
use crate::apply::grouping::{Grouping, Share};
use crate::apply::{Applier, Bounds, Connection, Policy};
use crate::routines::Routines;
use crate::schema::Manner;
use crate::target::stored::Stored;
use crate::{Shared, copy};

/// Barriers tend to come in crowds, so after one that is no event, import stays in one session for this long.
const BARRIER_COOLING: Duration = Duration::from_secs(1);
const RESET_COUNTERS: &str = ", (transactions, inserts, updates, deletes, truncates, settled) = (0, 0, 0, 0, 0, 0)";

/// Has the cluster record that both databases know the link, and lets reception start.
pub async fn establish(shared: &Shared, position: Position) -> Result<()> {
    let assignment = shared.context.assignment();
    if !assignment.established {
        shared.context.member.leader.call::<()>(&ToCoordinator::Established { link: assignment.id.clone() }).await?;
    }
    shared.progress.send_modify(|progress| progress.applied = Some(position));
    Ok(())
}

fn storing(link: &str, control: &Control, more: &str) -> String {
    let (control, link) = (quote::literal(&to_json(control)), quote::literal(link));
    format!("UPDATE syncline.target_links SET control = {control}{more} WHERE link = {link};")
}

/// Applies the orders that have been heard, and what follows from the position.
fn obey(shared: &Shared, control: &mut Control, position: Position) {
    let (assignment, heard) = (shared.context.assignment(), shared.progress.borrow().heard.clone());
    let import = &assignment.definition.import;
    for (number, order, received) in
        assignment.orders.iter().filter_map(|(number, order)| Some((*number, order, *heard.get(number)?)))
    {
        control.review(position, import, unix_seconds());
        control.obey(number, order, import, Now { unix_seconds: unix_seconds(), received: received.max(position) });
    }
    control.review(position, import, unix_seconds());
    if !assignment.definition.routines().is_empty() {
        control.method = Method::Table;
    }
}

/// A statement that takes the way back from a cutover past the changes that came from its own target.
fn turning_back(link: &Assignment) -> String {
    let Some(from) = link.reversal.as_ref().and_then(|reversal| reversal.from) else { return String::new() };
    format!(
        "UPDATE syncline.target_links SET position = '{from}' WHERE link = {} AND position < '{from}';",
        quote::literal(&link.id)
    )
}

/// The position from which all tables agree.
fn agreement(stored: &Stored) -> Position {
    stored.tables.values().map(|table| table.snapshot.unwrap_or(Position(u64::MAX))).max().unwrap_or_default()
}

pub async fn run(shared: Arc<Shared>, queue: Arc<Queue>) -> Result<Rest> {
    let (context, lease, assignment) = (&shared.context, shared.context.lease(), shared.context.assignment());
    let mut wire = context.server()?.wire().await?;
    let mut stored = Stored::default();
    if lease.take(&mut wire).await? {
        wire.run(&(groups::gather(&lease.link) + &crate::group::leaving(&lease.link) + &turning_back(&assignment)))
            .await?;
        stored = Stored::load(&mut wire, &lease).await?;
    }
    if stored.position.is_none() && assignment.established {
        return Err(Fault::OtherDatabase(Side::Target));
    }
    context.recovered("import");
    let first = || {
        Control::new(&assignment.definition.import, Now { unix_seconds: unix_seconds(), received: Position::default() })
    };
    let mut control = stored.control.clone().unwrap_or_else(first);
    if let Some(Restart(method)) = *lock(&shared.restart) {
        control.resume(method);
    }
    obey(&shared, &mut control, stored.position.unwrap_or_default());
    // After the first copy, import goes on beside any other.
    let copies = stored.needs_copy() && !control.stopped() && control.copied;
    if copies {
        stored = shared.with_agent(copy::prepare(&shared, stored)).await?;
    } else if stored.needs_copy() && !control.stopped() {
        shared.with_agent(copy::run(&shared, stored)).await?;
        stored = Stored::load(&mut wire, &lease).await?;
    }
    let held = behind::needed(&stored);
    shared.progress.send_modify(|progress| progress.held = held);
    let Some(position) = stored.position else {
        shared.progress.send_modify(|progress| progress.obeyed = control.obeyed);
        return Ok(Rest::Stopped);
    };
    establish(&shared, position).await?;
    shared.progress.send_modify(|progress| (progress.counts, progress.notes) = (stored.counts, stored.notes.clone()));
    if control.stopped() || assignment.reversal.as_ref().is_some_and(|reversal| reversal.from.is_none()) {
        wire.run(&storing(&lease.link, &control, "")).await?;
        shared
            .progress
            .send_modify(|progress| (progress.obeyed, progress.method) = (control.obeyed, Some(control.method)));
        return Ok(Rest::Stopped);
    }
    // A start is what lets reception run again.
    shared
        .progress
        .send_if_modified(|progress| (progress.state == LinkState::Stopped).then(|| progress.retry()).is_some());
    let _ = queue.watch().wait_for(|extent| extent.covers(held.unwrap_or(position))).await;
    let (mut connection, routines) = (Connection::new(wire).await?, Routines::new(context, "import"));
    if !copies {
        let (policy, routines) =
            (Policy::new(&assignment.definition.import, &control.settlements), Some(routines.clone()));
        behind::catch_up(
            &shared,
            &mut connection,
            &queue,
            &mut stored,
            Bounds { policy, routines, manner: Manner::of(&assignment.definition), ..Bounds::default() },
        )
        .await?;
        shared.progress.send_modify(|progress| progress.held = None);
    }
    let applier = Applier::new(lease, stored.tables.clone(), queue.clone(), position)?;
    let formed = stored
        .grouping
        .take()
        .map(|grouping| Formed { grouping: grouping.into(), positions: stored.group_positions.clone() });
    let (agreed, has_steps) =
        (Some(if copies { Position(u64::MAX) } else { agreement(&stored) }), !stored.steps.is_empty());
    let ((wanted, crew, serial_until, blocked), to_copy) = (Default::default(), stored.clone());
    let (held, began) = (copies.then(|| held.unwrap_or(position)), Instant::now());
    let session = Session {
        shared: &shared,
        queue: &queue,
        assignment,
        stored,
        control,
        connection,
        applier,
        routines,
        agreed,
        has_steps,
        held,
        blocked,
        formed,
        wanted,
        crew,
        serial_until,
        began,
    };
    tokio::select! {
        rest = session.run() => rest,
        copied = shared.with_agent(copy::fill(&shared, &to_copy, true)), if copies => copied.and(Err(Fault::Restart("a copy is done".into()))),
    }
}

struct Session<'a> {
    shared: &'a Shared,
    queue: &'a Arc<Queue>,
    assignment: Arc<Assignment>,
    stored: Stored,
    control: Control,
    connection: Connection,
    applier: Applier,
    /// Tables that were copied at different snapshots agree only once import has passed this.
    agreed: Option<Position>,
    /// Whether steps wait for that.
    has_steps: bool,
    /// While tables are being copied: the position that the queue keeps for them, and whether import has met an event
    /// about a table, which must wait for that copy.
    held: Option<Position>,
    blocked: bool,
    routines: Arc<Routines>,
    formed: Option<Formed>,
    /// The grouping that suits the tables as they are now.
    wanted: Option<Arc<Grouping>>,
    crew: Crew,
    /// Set while a barrier is ahead, and for a while after it.
    serial_until: Option<(Position, Instant)>,
    began: Instant,
}

impl Session<'_> {
    fn import(&self) -> &Import {
        &self.assignment.definition.import
    }

    async fn run(mut self) -> Result<Rest> {
        self.formed.iter().for_each(|formed| formed.show(self.shared, self.applier.position()));
        loop {
            self.attend().await?;
            if self.control.stopped() {
                return Ok(Rest::Stopped);
            }
            let (shared, queue, position) = (self.shared, self.queue, self.applier.position());
            let idle = match self.control.mode {
                _ if self.held.is_some() && (self.blocked || self.control.limit().is_some()) => {
                    interruption(shared, self.control.obeyed, self.began, || false).await
                }
                Mode::Paused { listens_after } if self.control.copied => tokio::select! {
                    found = lookahead::restart(self.import(), queue, listens_after.max(position), self.control.limit()) => {
                        match found? {
                            Some(Restart(method)) => self.control.resume(method),
                            None => self.control.end_paused(),
                        }
                        false
                    }
                    () = super::until_time(self.control.resumes_at) => false,
                    idle = interruption(shared, self.control.obeyed, self.began, || self.control.limit().is_none() && self.held.is_none()) => idle,
                },
                _ => match self.runs_groups().await? {
                    true => self.groups().await?,
                    false => self.serial().await?,
                },
            };
            if idle {
                self.write("").await?;
                return Ok(match self.control.mode {
                    Mode::Paused { listens_after } => {
                        Rest::Paused(listens_after.max(position), self.control.resumes_at)
                    }
                    Mode::Importing => Rest::Idle(self.applier.position()),
                });
            }
        }
    }

    /// Obeys new orders, ends the first copy if import has come far enough, and says how things stand.
    async fn attend(&mut self) -> Result<()> {
        if self.agreed.take_if(|agreed| self.applier.position() >= *agreed).is_some() {
            if std::mem::take(&mut self.has_steps) {
                copy::finish(self.shared).await?;
            }
            self.control.copied = true;
        }
        // A plain stop takes in the tables that are being copied.
        obey(self.shared, &mut self.control, self.held.unwrap_or(self.applier.position()));
        if self.control.mode == Mode::Importing && !self.control.stopped() {
            for name in self.assignment.definition.routines() {
                drop(self.routines.get(name).await?);
            }
        } else {
            self.routines.end().await?;
        }
        if self.stored.control.as_ref() != Some(&self.control) || self.control.stopped() {
            self.write(&storing(&self.assignment.id, &self.control, "")).await?;
            self.stored.control = Some(self.control.clone());
        }
        *lock(&self.shared.restart) = None;
        let state = match self.control.mode {
            _ if self.control.stopped() => LinkState::Stopped,
            Mode::Paused { .. } if self.control.copied && self.held.is_none() => LinkState::Paused,
            _ if self.agreed.is_some() => LinkState::Copying,
            _ => LinkState::Importing,
        };
        let (method, obeyed) = (self.control.method, self.control.obeyed);
        self.shared.progress.send_if_modified(|progress| {
            let now = (state, Some(method), obeyed, true);
            let changed = now != (progress.state, progress.method, progress.obeyed, progress.attending);
            if (state, Some(method)) != (progress.state, progress.method) {
                tracing::info!(position = %self.applier.position(), ?method, "{}", format!("{state:?}").to_lowercase());
            }
            (progress.state, progress.method, progress.obeyed, progress.attending) = now;
            progress.copy.take_if(|_| state != LinkState::Copying);
            changed
        });
        Ok(())
    }

    /// Commits statements durably, and so all that came before.
    async fn write(&mut self, statements: &str) -> Result<()> {
        let durable = self.applier.write(&mut self.connection, statements).await?;
        let durable = self.release(durable);
        self.shared.progress.send_modify(|progress| progress.durable = durable);
        Ok(())
    }

    /// Lets the queue trim what is durable and no longer needed, and returns how far that is.
    fn release(&self, durable: Durable) -> Durable {
        let durable = self.held.map_or(durable, |held| durable.up_to(held));
        self.queue.release(durable);
        durable
    }

    fn bounds(&self, method: Method) -> Bounds {
        let (import, link) = (self.import(), &self.assignment.definition);
        let for_copy = self.agreed.filter(|_| !self.control.copied);
        Bounds {
            until: for_copy.into_iter().chain(self.control.limit()).min(),
            transactions: if method == Method::Table {
                import.max_transactions_by_table
            } else {
                import.max_transactions
            },
            changes: import.max_changes,
            time: import.max_commit_wait,
            delay: import.delay.filter(|_| self.control.copied),
            policy: Policy::new(import, &self.control.settlements),
            imported: self.stored.early.clone(),
            keeps_tables: self.held.is_some(),
            pauses_after: (link.ddl == Ddl::Pause && self.control.copied).then_some(self.control.paused_for),
            manner: Manner::of(link),
            defers_copies: !link.source.is_files(),
            on_unsafe_truncate: import.on_unsafe_truncate.map(Code),
            routines: Some(self.routines.clone()),
            ..Bounds::default()
        }
    }

    /// Whether the next step is the groups'. They need every table copied, no barrier ahead, and no other grouping.
    async fn runs_groups(&mut self) -> Result<bool> {
        let position = self.applier.position();
        self.serial_until.take_if(|(barrier, cooled)| position > *barrier && Instant::now() >= *cooled);
        if self.control.method != Method::Table {
            self.crew = Crew::default();
        }
        if self.control.method != Method::Table || self.agreed.is_some() || self.serial_until.is_some() {
            return Ok(false);
        }
        if self.wanted.is_none() {
            let (stored, import) = (&self.stored, &self.assignment.definition.import);
            self.wanted =
                Some(self.connection.with_catalog(async |wire| groups::choose(wire, stored, import).await).await?);
        }
        Ok(self.formed.as_ref().is_none_or(|formed| Some(&formed.grouping) == self.wanted.as_ref()))
    }

    /// Lets the groups run until something needs them all. Returns whether that is idleness.
    async fn groups(&mut self) -> Result<bool> {
        let (shared, queue, position) = (self.shared, self.queue, self.applier.position());
        let (grouping, bounds) = (self.wanted.clone().expect("a grouping was chosen"), self.bounds(Method::Table));
        self.write(&groups::form(&self.assignment.id, &grouping)).await?;
        let formed =
            self.formed.get_or_insert_with(|| Formed { positions: vec![position; grouping.names.len()], grouping });
        formed.positions.iter_mut().for_each(|own| *own = position.max(*own));
        formed.show(shared, position);
        let (halt, mut idle) = (CancellationToken::new(), false);
        let caught_up = || shared.progress.borrow().applied >= queue.extent().through();
        let watch = async {
            let restarted = async {
                let _ = shared.progress.subscribe().wait_for(|progress| progress.state == LinkState::Failed).await;
                super::await_restart(shared, queue, None).await
            };
            tokio::select! {
                outcome = restarted => return outcome.err().unwrap_or(Fault::Restart("a restart event has arrived".into())),
                found = interruption(shared, self.control.obeyed, self.began, caught_up) => idle = found,
            }
            halt.cancel();
            std::future::pending().await
        };
        let at_barrier = tokio::select! {
            outcome = self.crew.run((shared, queue), &self.stored, formed, &bounds, &halt) => outcome?,
            fault = watch => return Err(fault),
        };
        let hindmost = formed.positions.iter().copied().min().unwrap_or(position);
        self.serial_until = at_barrier.then(|| (hindmost, Instant::now() + BARRIER_COOLING));
        self.applier.go_on_from(hindmost, Share::All)?;
        self.write(&groups::gather(&self.assignment.id)).await?;
        Ok(idle)
    }

    /// Applies one batch in this session alone. Returns whether it was idle for too long instead.
    async fn serial(&mut self) -> Result<bool> {
        let (shared, position, mut bounds) = (self.shared, self.applier.position(), self.bounds(self.control.method));
        match &self.formed {
            Some(formed) if position < formed.furthest() => {
                bounds.until = bounds.until.into_iter().chain([formed.furthest()]).min();
                self.applier.share(Share::Rest(formed.grouping.clone(), formed.positions.clone()));
            }
            Some(_) => {
                self.write(&groups::dissolve(&self.assignment.id)).await?;
                self.applier.share(Share::All);
                self.formed = None;
                shared.progress.send_modify(|progress| (progress.groups, progress.grouping) = Default::default());
                return Ok(false);
            }
            None => {}
        }
        tokio::select! {
            biased;
            idle = interruption(shared, self.control.obeyed, self.began, || self.queue.extent().through() <= Some(position) && self.held.is_none()) => return Ok(idle),
            ready = self.applier.ready() => ready?,
        }
        let (control, link, import) = (&mut self.control, &self.assignment.id, &self.assignment.definition.import);
        let (mut met, mut reset, mut switched) = (false, false, false);
        // What events do commits with the transaction that raised them.
        let act = |codes: &[_], end: Position| {
            for code in codes {
                (met, reset) = (true, control.meet(*code, end, import) || reset);
                switched |= matches!(import.on_event.get(code), Some(Action::SwitchTransaction | Action::SwitchTable));
            }
            if met { storing(link, control, if reset { RESET_COUNTERS } else { "" }) } else { String::new() }
        };
        let done = shared.batch(&mut self.connection, &mut self.applier, &bounds, act).await?;
        let durable = done.durable.map(|durable| self.release(durable));
        self.blocked = done.barrier;
        let needs_copy = self.held.is_none() && self.applier.needs_copy();
        if done.barrier && self.held.is_none() {
            tracing::info!("the next transaction changes the schema: `syncline resume` applies it");
            self.control.meet_schema_change(self.applier.position());
        }
        shared.progress.send_modify(|progress| {
            (progress.applied, progress.durable) = (Some(self.applier.position()), durable.unwrap_or(progress.durable));
            progress.counts = if reset { Counts::default() } else { progress.counts };
            progress.state =
                if self.applier.has_pending() || done.remains.steps { LinkState::Copying } else { progress.state };
            progress.add_notes(done.remains.notes);
        });
        if met {
            self.serial_until = None;
        }
        if switched {
            self.routines.end().await?;
        }
        if needs_copy {
            return Err(Fault::Restart("a table is to be copied".into()));
        } else if done.amended {
            self.stored.tables = self.applier.stored_tables().clone();
            (self.agreed, self.has_steps) = (Some(agreement(&self.stored)), self.has_steps || done.remains.steps);
            (self.wanted, self.crew) = Default::default();
        }
        Ok(false)
    }
}

/// Waits for an order, or until the connection has had nothing to do for long enough, which it returns. May be cancelled.
async fn interruption(shared: &Shared, obeyed: u64, began: Instant, has_nothing_to_do: impl Fn() -> bool) -> bool {
    let idle = async {
        let Some(limit) =
            shared.context.assignment().definition.import.disconnect_after.filter(|limit| !limit.is_zero())
        else {
            return std::future::pending().await;
        };
        loop {
            let left = limit.saturating_sub(shared.progress.borrow().last_work.unwrap_or(began).max(began).elapsed());
            if left.is_zero() && has_nothing_to_do() {
                return;
            }
            tokio::time::sleep(left.max(Duration::from_millis(100))).await;
        }
    };
    tokio::select! {
        biased;
        () = shared.until_order_after(obeyed) => false,
        () = idle => true,
    }
}
