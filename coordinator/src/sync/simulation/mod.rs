//! The real manager, cut and Raft state, among simulated databases and workers, through seeded histories of faults.

mod sources;
mod targets;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use syncline_common::definition::group::Interval;
use syncline_common::round::{Answer, Ask, ByMember, Course, Cut};
use syncline_common::{Fault, Result, definition};

use self::sources::Sources;
use self::targets::{Member, Site, Targets};
use super::cut::{self, Plan, Survey};
use super::manager::{Action, Manager, Peer, Want};
use crate::cluster::group::{Decision, Group};
use crate::cluster::tests::label;

const HISTORIES: u64 = 10_000;
const STORMY_STEPS: usize = 250;
const CALM_STEPS: usize = 5000;
const STEP: Duration = Duration::from_millis(2);

/// A conversation. Its worker may go on with what it was asked long after the manager has gone.
struct Line {
    attempt: usize,
    peer: Peer,
    site: Site,
    asks: VecDeque<Ask>,
    answers: VecDeque<Result<Answer>>,
    broken: bool,
}

struct Attempt {
    id: usize,
    manager: Manager,
    /// Whether its leader has been deposed, which it does not know.
    stale: bool,
    proposal: Option<(u64, Decision)>,
    covers_request: bool,
}

#[derive(Debug, Default)]
struct Tally {
    commits: usize,
    early_branches: usize,
    awaited: usize,
    recovered_commits: usize,
    rollbacks: usize,
    stale_steps: usize,
}

struct World<'a> {
    random: SmallRng,
    now: Duration,
    plan: fn(&ByMember<Survey>) -> Plan,
    group: Group,
    committed: BTreeSet<u64>,
    /// Proposals whose managers have given up on them.
    in_flight: Vec<(u64, Decision)>,
    attempts: Vec<Attempt>,
    lines: Vec<Line>,
    sources: Sources,
    targets: Targets,
    epoch: u64,
    serial: usize,
    requested: bool,
    tally: &'a mut Tally,
}

impl World<'_> {
    fn lead(&mut self) {
        self.serial += 1;
        let (id, mut manager) = (self.serial, Manager::new(self.group.clone()));
        manager.plan = self.plan;
        let agents = self.group.definition.links.iter().map(|name| (Peer::Agent(name.clone()), Vec::new()));
        let sites = self
            .group
            .sites
            .iter()
            .map(|site| (Peer::Site(site[0].clone()), site.iter().map(|name| self.targets.number(name)).collect()));
        for (peer, members) in agents.chain(sites) {
            self.serial += 1;
            let mut site = Site::default();
            (site.id, site.members, site.epoch) = (self.serial, members, self.epoch);
            self.lines.push(Line {
                attempt: id,
                peer,
                site,
                asks: VecDeque::new(),
                answers: VecDeque::new(),
                broken: false,
            });
        }
        self.attempts.push(Attempt { id, manager, stale: false, proposal: None, covers_request: false });
    }

    fn decide(&mut self, round: u64, decision: Decision) -> Result<()> {
        let commits = matches!(decision, Decision::Commit { .. });
        self.group.decide(round, decision).map(|()| self.committed.extend(commits.then_some(round)))
    }

    fn end_attempts(&mut self, chosen: impl Fn(&Attempt) -> bool) {
        self.in_flight
            .extend(self.attempts.extract_if(.., |attempt| chosen(attempt)).filter_map(|attempt| attempt.proposal));
    }

    /// Lets each manager act, and perhaps hear the outcome of its proposal.
    fn run_managers(&mut self, lossy: bool) {
        if !self.group.settled && self.attempts.iter().all(|attempt| attempt.stale) {
            self.lead();
        }
        for mut attempt in std::mem::take(&mut self.attempts) {
            if let Some((round, decision)) = attempt.proposal.take_if(|_| self.random.random_bool(0.6)) {
                // A proposal that times out may take effect all the same.
                let lost = attempt.stale || (lossy && self.random.random_bool(0.05));
                self.in_flight.extend(lost.then(|| (round, decision.clone())));
                attempt.manager.decided(if lost { Err(Fault::NotLeader) } else { self.decide(round, decision) });
            }
            attempt.manager.review(self.now, self.requested.then_some(Want::SyncPoint));
            self.tally.awaited += attempt.manager.awaited.len();
            let mut ended = false;
            for action in std::mem::take(&mut attempt.manager.actions) {
                match action {
                    Action::Ask(peer, ask) => {
                        self.tally.stale_steps += usize::from(attempt.stale);
                        self.lines
                            .iter_mut()
                            .find(|line| (line.attempt, &line.peer) == (attempt.id, &peer))
                            .unwrap()
                            .asks
                            .push_back(ask);
                    }
                    Action::Propose(round, decision) => attempt.proposal = Some((round, decision)),
                    Action::Opened => attempt.covers_request = self.requested,
                    Action::Served => self.requested &= !attempt.covers_request,
                    Action::End(_) => ended = true,
                }
            }
            self.attempts.extend((!ended).then_some(attempt));
        }
    }

    /// Has some agents and sites do one thing, and delivers some answers.
    fn run_lines(&mut self) {
        self.lines.retain(|line| {
            self.attempts.iter().any(|attempt| attempt.id == line.attempt) || (!line.broken && !line.asks.is_empty())
        });
        for line in &mut self.lines {
            let attempt = self.attempts.iter_mut().find(|attempt| attempt.id == line.attempt);
            if !self.random.random_bool(if attempt.is_some() { 0.7 } else { 0.1 }) {
                continue;
            }
            let source = &mut self.sources.all[self.targets.number(line.peer.member())];
            let answer = match line.asks.front() {
                _ if line.broken => None,
                Some(Ask::Open { .. }) => Some(Ok(Answer::Opened { position: source.end, looked: true })),
                Some(Ask::Close) => Some(Ok(Answer::Closed {
                    in_doubt: source.in_doubt.keys().cloned().collect(),
                    position: source.write(),
                })),
                Some(ask) => {
                    let before = self.targets.outcomes.len();
                    let answer = self.targets.answer(&mut line.site, ask, &self.sources);
                    let settled = self.targets.outcomes[before..].iter().filter(|_| matches!(ask, Ask::Settle(_)));
                    settled.for_each(|(_, committed)| {
                        *if *committed { &mut self.tally.recovered_commits } else { &mut self.tally.rollbacks } += 1
                    });
                    answer
                }
                None => self.targets.notice(&mut line.site, &self.sources).map(Ok),
            };
            if let Some(answer) = answer {
                line.asks.pop_front();
                line.broken = answer.is_err();
                line.answers.push_back(answer);
            }
            // A manager hears nothing while it waits for Raft.
            if let Some(attempt) =
                attempt.filter(|attempt| attempt.proposal.is_none() && attempt.manager.actions.is_empty())
                && let Some(answer) = line.answers.pop_front_if(|_| self.random.random_bool(0.8))
            {
                attempt.manager.hear(&line.peer, answer, self.now);
            }
        }
    }

    fn steer(&mut self, course: Course) {
        self.group.steer(course);
        self.end_attempts(|attempt| !attempt.stale);
    }

    fn strike(&mut self) {
        let sever =
            |line: &mut Line| (line.broken, line.answers) = (true, [Err(Fault::Restart("it is lost".into()))].into());
        match self.random.random_range(0..7) {
            0 => self.end_attempts(|_| true),
            1 => self.attempts.iter_mut().for_each(|attempt| attempt.stale = true),
            // Messages are lost with their connection, in either direction.
            2 => self.lines.iter_mut().choose(&mut self.random).into_iter().for_each(sever),
            3 => {
                let database = self.targets.members.iter().choose(&mut self.random).unwrap().database;
                self.targets
                    .members
                    .iter_mut()
                    .filter(|member| member.database == database)
                    .for_each(|member| member.session = None);
            }
            // The members move, while their old worker and an old leader may carry on.
            4 => {
                self.epoch += 1;
                let lingers = self.random.random_bool(0.5);
                self.attempts.iter_mut().for_each(|attempt| attempt.stale = true);
                self.end_attempts(|_| !lingers);
            }
            5 => self.requested = true,
            _ => self.steer(if self.group.runs() { Course::Stopped } else { Course::Running }),
        }
    }

    fn step(&mut self, stormy: bool) -> Result<(), String> {
        self.now += STEP;
        if stormy && self.random.random_bool(0.3) {
            self.sources.begin(&mut self.random);
        }
        (0..2).for_each(|_| self.sources.go_on(&mut self.random));
        if stormy && self.random.random_bool(if self.group.settled { 0.3 } else { 0.025 }) {
            self.strike();
        }
        for (member, source) in self.targets.members.iter_mut().zip(&self.sources.all) {
            if member.cut.is_none() && self.random.random_bool(0.1) {
                member.cut = Some(Cut { position: source.end, early: BTreeSet::new() });
                member.rows = source.stream.iter().filter(|entry| entry.commits()).map(|entry| entry.at).collect();
            }
        }
        if let Some((round, decision)) = self.in_flight.pop_if(|_| self.random.random_bool(0.3)) {
            let _ = self.random.random_bool(0.5).then(|| self.decide(round, decision));
        }
        self.run_managers(stormy);
        self.run_lines();
        self.check()
    }

    fn check(&mut self) -> Result<(), String> {
        let (outcomes, members) = (std::mem::take(&mut self.targets.outcomes), &self.targets.members);
        if let Some((round, _)) =
            outcomes.iter().find(|(round, committed)| *committed != self.committed.contains(round))
        {
            return Err(format!("round {round} has ended otherwise than Raft says"));
        } else if self.targets.doubled {
            return Err("a transaction was imported twice".into());
        } else if let Course::Failed { fault, .. } = &self.group.course {
            return Err(format!("the group has failed: {fault}"));
        }
        let together = members.iter().all(|member| member.sync_point == members[0].sync_point);
        let one_database = members.iter().all(|member| member.database == members[0].database);
        if !together && (one_database || self.group.settled) {
            return Err("the members stand at different sync points".into());
        } else if self.group.settled && self.group.aligned && !self.targets.prepared.is_empty() {
            return Err("a stopped group has something prepared".into());
        } else if together && outcomes.iter().any(|(_, committed)| *committed) {
            self.tally.commits += 1;
            self.tally.early_branches +=
                members.iter().flat_map(|member| &member.cut).map(|cut| cut.early.len()).sum::<usize>();
            return self.targets.check_whole(&self.sources);
        }
        Ok(())
    }

    fn calm_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> Result<(), String> {
        for _ in 0..CALM_STEPS {
            if holds(self) {
                return Ok(());
            }
            self.step(false)?;
        }
        Err(format!("it never came about that {what}"))
    }
}

fn history(seed: u64, plan: fn(&ByMember<Survey>) -> Plan, tally: &mut Tally) -> Result<(), String> {
    let mut random = SmallRng::seed_from_u64(seed);
    let (count, databases) = (random.random_range(2..=4), random.random_range(1..=3));
    let (mut sources, mut targets) = (Sources::default(), Targets::default());
    for number in 0..count {
        let mut member = Member::default();
        member.database = random.random_range(0..databases);
        sources.all.push(Default::default());
        targets.names.push(label(&format!("m{number}")));
        targets.members.push(member);
    }
    let definition = definition::group::Group {
        links: targets.names.clone(),
        sync_interval: Interval(Some(10 * STEP)),
        global_id: None,
    };
    let (group, (now, committed, in_flight, attempts, lines, epoch, serial, requested)) =
        (Group::new("g".into(), definition), Default::default());
    let mut world = World {
        random,
        now,
        plan,
        group,
        committed,
        in_flight,
        attempts,
        lines,
        sources,
        targets,
        epoch,
        serial,
        requested,
        tally,
    };
    (0..STORMY_STEPS).try_for_each(|_| world.step(true))?;

    world.end_attempts(|attempt| attempt.stale);
    world.steer(Course::Running);
    // The timer alone must bring everything over.
    world.calm_until("all was imported", |world| {
        let mut pairs = world.targets.members.iter().zip(&world.sources.all);
        world.sources.is_quiet()
            && pairs.all(|(member, source)| {
                member.rows.len() == source.stream.iter().filter(|entry| entry.commits()).count()
            })
    })?;
    world.requested = true;
    world.calm_until("a request was served", |world| !world.requested)?;
    world.steer(Course::Stopped);
    world.calm_until("the group settled", |world| world.group.settled && world.lines.is_empty())
}

#[test]
fn no_history_splits_a_global_transaction_or_an_outcome_and_every_one_settles() {
    let mut tally = Tally::default();
    for seed in 0..HISTORIES {
        history(seed, cut::plan, &mut tally).unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    }
    println!("{tally:?}");
    let Tally { commits, early_branches, awaited, recovered_commits, rollbacks, stale_steps } = tally;
    assert!(
        [commits, early_branches, awaited, recovered_commits, rollbacks, stale_steps].iter().all(|count| *count > 500),
        "{tally:?}"
    );
}

#[test]
fn cutting_where_the_round_opened_splits_transactions() {
    let weakened = |surveys: &ByMember<Survey>| {
        let cut = |survey: &Survey| Cut { position: survey.opened, early: BTreeSet::new() };
        Plan { cuts: surveys.iter().map(|(member, survey)| (member.clone(), cut(survey))).collect(), ..Plan::default() }
    };
    let faults: Vec<String> =
        (0..200).filter_map(|seed| history(seed, weakened, &mut Tally::default()).err()).collect();
    assert!(
        faults.len() > 150 && faults.iter().all(|fault| fault.ends_with("is split")),
        "{}: {faults:?}",
        faults.len()
    );
}
