//! One attempt at running a group, from claiming a round until something goes wrong. No I/O.
//!
//! Each phase asks every agent or every site one thing, and gathers the answers. Nothing here is stored, and an
//! attempt may be dropped at any instant:
//! Before Raft has the commit: the next attempt aborts the round there, and then has every site roll it back.
//! After: the next attempt finds it committed, and has every site commit it, before it opens another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use syncline_common::codec::Malformed;
use syncline_common::definition::Label;
use syncline_common::pg::quote;
use syncline_common::report::InDoubt;
use syncline_common::round::{Answer, Ask, Branch, ByMember, Course, Fate, Global, Stretch};
use syncline_common::{Fault, Position, Result};

use super::cut::{self, Plan, Survey};
use crate::cluster::group::{Decision, Group};

/// The sources are asked again about branches in doubt after half as long as these have been waited for, within this.
const POLL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
const OUT_OF_TURN: Malformed = Malformed("a member of a group answered out of turn");

/// A member's agent, or a site by its first member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Agent(Label),
    Site(Label),
}

impl Peer {
    pub fn member(&self) -> &Label {
        let (Peer::Agent(member) | Peer::Site(member)) = self;
        member
    }
}

/// What commands are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    /// All that the sources have committed is received, with a sync point only if an event in it asks for one.
    Reception,
    SyncPoint,
}

#[derive(Debug)]
pub enum Action {
    Ask(Peer, Ask),
    /// Its outcome is given to `decided`, before anything else happens.
    Propose(u64, Decision),
    /// What is wanted by now will have been done at the next `Served`.
    Opened,
    Served,
    End(Result<()>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Deciding(Decision),
    Settling,
    Readying,
    /// What is in doubt just after the first copies may be in one copy and not in another.
    Listing,
    Idle,
    Opening,
    Closing,
    Tail,
    Head,
    Resting {
        until: Duration,
    },
    Polling,
    Fates,
    Applying,
    Committing,
    Ended,
}

/// Times are measured from any one start.
pub struct Manager {
    /// As Raft holds it, if no other has decided anything since this attempt began.
    group: Group,
    pub phase: Phase,
    pub actions: Vec<Action>,
    /// Who has yet to answer.
    pub unanswered: BTreeSet<Peer>,
    pub awaited: Vec<InDoubt>,
    awaited_since: Duration,
    /// The first fault while sites are being settled, which goes on for the others.
    fault: Option<(Peer, Fault)>,
    databases: BTreeMap<String, Vec<Label>>,
    /// Whether changes are waiting, and whether a round is due at once.
    changes: bool,
    urgent: bool,
    /// When the last round opened, and whether it goes on only if an event asks for it.
    opened: Option<Duration>,
    tentative: bool,
    /// Whether it has all that a request needs.
    looked: bool,
    copies: bool,
    surveys: ByMember<Survey>,
    /// Each member's last close, with what was in doubt at it, and how far its tail has been read.
    closes: ByMember<(Position, BTreeSet<String>)>,
    read: ByMember<Position>,
    unmatched_branches: u64,
    /// Whether a member has just been copied. Its copy may hold the partners of the next round's branches.
    copied: bool,
    pub(super) plan: fn(&ByMember<Survey>) -> Plan,
}

impl Manager {
    pub fn new(group: Group) -> Self {
        let mut manager = Self {
            group,
            phase: Phase::Idle,
            actions: Vec::new(),
            unanswered: BTreeSet::new(),
            awaited: Vec::new(),
            awaited_since: Duration::ZERO,
            fault: None,
            databases: BTreeMap::new(),
            changes: false,
            urgent: false,
            opened: None,
            tentative: false,
            looked: true,
            copies: false,
            surveys: ByMember::new(),
            closes: ByMember::new(),
            read: ByMember::new(),
            unmatched_branches: 0,
            copied: false,
            plan: cut::plan,
        };
        match manager.group.course {
            Course::Running => manager.propose(Decision::Abort),
            _ => manager.ask_sites(Phase::Settling, Ask::Settle(manager.group.ledger)),
        }
        manager
    }

    fn propose(&mut self, decision: Decision) {
        self.unanswered.clear();
        self.actions.push(Action::Propose(self.group.ledger.open, decision.clone()));
        self.phase = Phase::Deciding(decision);
    }

    fn end(&mut self, outcome: Result<()>) {
        self.phase = Phase::Ended;
        self.actions.push(Action::End(outcome));
    }

    fn ask(&mut self, phase: Phase, peers: BTreeSet<Peer>, ask: Ask) {
        self.actions.extend(peers.iter().map(|peer| Action::Ask(peer.clone(), ask.clone())));
        (self.phase, self.unanswered) = (phase, peers);
    }

    fn ask_sites(&mut self, phase: Phase, ask: Ask) {
        self.ask(phase, self.group.sites.iter().map(|site| Peer::Site(site[0].clone())).collect(), ask);
    }

    fn ask_agents(&mut self, phase: Phase, ask: Ask) {
        self.ask(phase, self.group.definition.links.iter().cloned().map(Peer::Agent).collect(), ask);
    }

    pub fn decided(&mut self, outcome: Result<()>) {
        let Phase::Deciding(decision) = self.phase.clone() else { return };
        match (outcome.and_then(|()| self.group.decide(self.group.ledger.open, decision.clone())), decision) {
            (Ok(()), Decision::Abort) => self.ask_sites(Phase::Settling, Ask::Settle(self.group.ledger)),
            (Ok(()), Decision::Commit { .. }) => self.ask_sites(Phase::Committing, Ask::Commit),
            (outcome, _) => self.end(outcome),
        }
    }

    /// The round that the sites are importing or committing.
    pub fn importing(&self) -> Option<u64> {
        match self.phase {
            Phase::Applying | Phase::Deciding(Decision::Commit { .. }) => Some(self.group.ledger.open),
            Phase::Committing => Some(self.group.ledger.committed),
            _ => None,
        }
    }

    /// When `review` next has something to do by itself.
    pub fn alarm(&self) -> Option<Duration> {
        match self.phase {
            Phase::Resting { until } => Some(until),
            Phase::Idle if self.changes => self
                .group
                .definition
                .sync_interval
                .0
                .map(|interval| self.opened.map_or(Duration::ZERO, |at| at + interval)),
            _ => None,
        }
    }

    /// Draws what follows from the time, and from what is wanted. It is called after every input.
    pub fn review(&mut self, now: Duration, want: Option<Want>) {
        let due = self.alarm().is_some_and(|alarm| alarm <= now);
        match self.phase {
            // What is wanted may be just what is about to be served.
            _ if !self.actions.is_empty() => {}
            Phase::Resting { .. } if due => self.ask_agents(Phase::Polling, Ask::Close),
            Phase::Idle if due || self.urgent || want.is_some() => {
                (self.opened, self.tentative) = (Some(now), !due && !self.urgent && want == Some(Want::Reception));
                self.actions.push(Action::Opened);
                self.ask_agents(Phase::Opening, Ask::Open { thorough: self.urgent || want.is_some() });
            }
            _ => {}
        }
    }

    /// A fault means that the peer will say no more.
    pub fn hear(&mut self, peer: &Peer, answer: Result<Answer>, now: Duration) {
        if matches!(self.phase, Phase::Ended | Phase::Deciding(_)) {
            return;
        } else if let Ok(Answer::Waiting { asked }) = answer {
            (self.changes, self.urgent) = (true, self.urgent || asked);
            return;
        }
        let expected = self.unanswered.remove(peer);
        if let Err(fault) =
            answer.and_then(|answer| if expected { self.note(peer, answer) } else { Err(OUT_OF_TURN.into()) })
        {
            self.fault.get_or_insert((peer.clone(), fault));
        }
        match self.fault.take_if(|_| self.phase != Phase::Settling || self.unanswered.is_empty()) {
            Some((peer, fault)) => self.fail(peer.member(), fault),
            None if self.unanswered.is_empty() => self.go_on(now),
            None => {}
        }
    }

    fn fail(&mut self, member: &Label, fault: Fault) {
        let (member, fault) = match fault {
            Fault::InLink { link, fault } => (link.parse().unwrap_or_else(|_| member.clone()), *fault),
            fault => (member.clone(), fault),
        };
        match fault.passes() || !self.group.runs() {
            true => self.end(Err(fault.in_link(&member))),
            false => self.propose(Decision::Fail { member, fault }),
        }
    }

    fn note(&mut self, peer: &Peer, answer: Answer) -> Result<()> {
        let member = peer.member();
        match (&self.phase, answer) {
            (Phase::Settling, Answer::Settled { database }) => {
                let site = self.group.sites.iter().filter(|site| site[0] == *member).flatten();
                self.databases.entry(database).or_default().extend(site.cloned());
            }
            (Phase::Readying, Answer::Ready { copied }) => {
                (self.urgent, self.copied) = (self.urgent || copied, self.copied || copied)
            }
            (Phase::Opening, Answer::Opened { position, looked }) => {
                self.surveys.insert(member.clone(), Survey { opened: position, ..Survey::default() });
                self.looked &= looked;
            }
            (Phase::Listing | Phase::Closing | Phase::Polling, Answer::Closed { position, in_doubt }) => {
                self.closes.insert(member.clone(), (position, in_doubt));
            }
            (Phase::Tail | Phase::Fates, Answer::Tail(tails)) => {
                for (member, ended) in tails {
                    let (survey, (position, in_doubt)) =
                        self.surveys.get_mut(&member).zip(self.closes.get(&member)).ok_or(OUT_OF_TURN)?;
                    let mut open = in_doubt.clone();
                    if self.phase == Phase::Fates {
                        // One that is neither in doubt nor in the stream wrote nothing, or ended before the tail.
                        open = survey
                            .tail
                            .extract_if(.., |branch| branch.fate == Fate::InDoubt)
                            .map(|branch| branch.id)
                            .filter(|id| in_doubt.contains(id))
                            .collect();
                    }
                    for branch in &ended {
                        open.remove(&branch.id);
                    }
                    let pattern = self.group.definition.global_id.as_ref();
                    survey.tail.extend(ended.into_iter().chain(open.into_iter().map(|id| Branch {
                        global: Global::of(&id, pattern),
                        id,
                        fate: Fate::InDoubt,
                    })));
                    self.read.insert(member, *position);
                }
            }
            (Phase::Head, Answer::Head(heads)) => {
                for (member, head) in heads {
                    self.surveys.get_mut(&member).ok_or(OUT_OF_TURN)?.head = head;
                }
            }
            (Phase::Applying, Answer::Applied) => {}
            (Phase::Committing, Answer::Committed { copies }) => self.copies |= copies,
            _ => return Err(OUT_OF_TURN.into()),
        }
        Ok(())
    }

    /// Everyone has answered.
    fn go_on(&mut self, now: Duration) {
        match self.phase {
            Phase::Settling if !self.group.runs() => self.propose(Decision::Settled),
            Phase::Settling if self.databases.len() < self.group.sites.len() => {
                self.propose(Decision::Unite(self.databases.values().cloned().collect()));
            }
            Phase::Settling => {
                let (definition, two_phase) = (&self.group.definition, self.group.sites.len() > 1);
                let (global_id, timed) = (definition.global_id.clone(), definition.sync_interval.0.is_some());
                self.ask_sites(Phase::Readying, Ask::Ready { global_id, two_phase, timed });
            }
            Phase::Readying if self.group.aligned => self.phase = Phase::Idle,
            Phase::Readying => self.ask_agents(Phase::Listing, Ask::Close),
            Phase::Listing => {
                let listed = self
                    .closes
                    .iter()
                    .flat_map(|(link, (_, ids))| ids.iter().map(|id| InDoubt { link: link.clone(), id: id.clone() }));
                (self.awaited, self.awaited_since, self.urgent) = (listed.collect(), now, true);
                self.poll(now);
            }
            Phase::Opening => self.ask_agents(Phase::Closing, Ask::Close),
            Phase::Closing => self.ask_sites(Phase::Tail, Ask::Tail(self.stretches(|_, survey| (survey.opened, None)))),
            Phase::Tail => {
                let until = self.surveys.iter().map(|(member, survey)| (member.clone(), survey.opened)).collect();
                let wanted =
                    self.surveys.values().flat_map(|survey| &survey.tail).map(|branch| branch.global).collect();
                self.ask_sites(Phase::Head, Ask::Head { until, wanted });
            }
            Phase::Head if self.tentative && !self.surveys.values().any(|survey| survey.head.asked) => self.serve(),
            Phase::Head | Phase::Fates => self.cut(now),
            Phase::Polling => self.poll(now),
            Phase::Applying => {
                // All that was waiting is in this round, or will be told of again once it is committed.
                (self.changes, self.urgent) = (false, false);
                self.propose(Decision::Commit { unmatched_branches: self.unmatched_branches });
            }
            // What is wanted includes the new table, so it waits for the next attempt's first round.
            Phase::Committing if self.copies => self.end(Ok(())),
            Phase::Committing => self.serve(),
            Phase::Idle | Phase::Resting { .. } | Phase::Deciding(_) | Phase::Ended => {}
        }
    }

    fn serve(&mut self) {
        self.surveys.clear();
        self.actions.extend(std::mem::replace(&mut self.looked, true).then_some(Action::Served));
        self.phase = Phase::Idle;
    }

    /// Each member's stream up to its last close. `start` says from where, and which branches are of interest.
    fn stretches(&self, start: impl Fn(&Label, &Survey) -> (Position, Option<BTreeSet<String>>)) -> ByMember<Stretch> {
        let stretch = |(member, survey): (&Label, &Survey)| {
            let (from, only) = start(member, survey);
            (member.clone(), Stretch { from, until: self.closes[member].0, only })
        };
        self.surveys.iter().map(stretch).collect()
    }

    fn cut(&mut self, now: Duration) {
        let Plan { cuts, awaited, missing, unmatched_branches } = (self.plan)(&self.surveys);
        if let Some(first) = missing.first().filter(|_| !self.group.forewarned) {
            let more = if missing.len() > 1 { format!("and {} more were", missing.len() - 1) } else { "was".into() };
            let which = format!("prepared transaction {} {more}", quote::one_line(&quote::literal(&first.id)));
            self.fail(&first.link, Fault::Disagreement(which));
        } else if awaited.is_empty() {
            self.unmatched_branches = if std::mem::take(&mut self.copied) { 0 } else { unmatched_branches };
            self.ask_sites(Phase::Applying, Ask::Apply { round: self.group.ledger.open, cuts });
        } else {
            (self.awaited, self.awaited_since) = (awaited, now);
            self.poll(now);
        }
    }

    /// Goes on once no awaited branch is in doubt any more.
    fn poll(&mut self, now: Duration) {
        self.awaited.retain(|branch| self.closes[&branch.link].1.contains(&branch.id));
        if !self.awaited.is_empty() {
            self.phase = Phase::Resting { until: now + ((now - self.awaited_since) / 2).clamp(POLL.0, POLL.1) };
        } else if self.surveys.is_empty() {
            self.phase = Phase::Idle;
        } else {
            let in_doubt = |survey: &Survey| {
                survey
                    .tail
                    .iter()
                    .filter(|branch| branch.fate == Fate::InDoubt)
                    .map(|branch| branch.id.clone())
                    .collect()
            };
            let stretches = self.stretches(|member, survey| {
                (self.read.get(member).copied().unwrap_or(survey.opened), Some(in_doubt(survey)))
            });
            self.ask_sites(Phase::Fates, Ask::Tail(stretches));
        }
    }
}
