//! Target databases, and workers that answer a manager as `syncline-worker` does.

use std::collections::{BTreeMap, BTreeSet};

use syncline_common::definition::Label;
use syncline_common::round::{Answer, Ask, Branch, ByMember, Cut, Fate, Head};
use syncline_common::{Fault, Position, Result};

use super::sources::Sources;

#[derive(Default)]
pub struct Member {
    pub database: usize,
    /// None until it has been copied.
    pub cut: Option<Cut>,
    pub sync_point: u64,
    /// The commits whose rows the target holds.
    pub rows: BTreeSet<Position>,
    /// The conversation whose session is alive, and the round that the latest began with.
    pub session: Option<usize>,
    fence: u64,
    /// The newest worker's epoch that the target has seen.
    pub epoch: u64,
}

/// A round's work in one database. Members are numbered.
#[derive(Clone)]
pub struct Transaction {
    pub round: u64,
    pub cuts: BTreeMap<usize, Cut>,
}

/// A worker's side of one conversation.
#[derive(Default)]
pub struct Site {
    pub id: usize,
    pub members: Vec<usize>,
    pub epoch: u64,
    connected: bool,
    two_phase: bool,
    /// What it read of its members when it was ready, or has committed since.
    cuts: BTreeMap<usize, Cut>,
    open: Option<Transaction>,
    told: bool,
}

#[derive(Default)]
pub struct Targets {
    pub names: Vec<Label>,
    pub members: Vec<Member>,
    pub prepared: Vec<Transaction>,
    /// Each round's outcomes, site by site, where it had been prepared.
    pub outcomes: Vec<(u64, bool)>,
    pub doubled: bool,
}

impl Targets {
    pub fn number(&self, name: &Label) -> usize {
        self.names.iter().position(|known| known == name).unwrap()
    }

    fn commit(&mut self, sources: &Sources, transaction: Transaction) {
        for (number, cut) in transaction.cuts {
            let member = &mut self.members[number];
            let last = member.cut.replace(cut.clone()).unwrap();
            for entry in sources.all[number]
                .stream
                .iter()
                .filter(|entry| entry.commits() && cut.covers(entry.at) && !last.covers(entry.at))
            {
                self.doubled |= !member.rows.insert(entry.at);
            }
            member.sync_point = transaction.round;
        }
        self.outcomes.push((transaction.round, true));
    }

    fn is_locked(&self, site: &Site) -> bool {
        self.prepared.iter().any(|prepared| site.members.iter().any(|member| prepared.cuts.contains_key(member)))
    }

    fn is_cut_off(&self, site: &Site) -> bool {
        site.connected && site.members.iter().any(|member| self.members[*member].session != Some(site.id))
    }

    /// What it says unasked.
    pub fn notice(&self, site: &mut Site, sources: &Sources) -> Option<Answer> {
        let waits = |(member, cut): (&usize, &Cut)| {
            sources.all[*member].stream.last().is_some_and(|last| last.at >= cut.position)
        };
        let tells = site.open.is_none() && !site.told && site.cuts.iter().any(waits);
        site.told |= tells;
        tells.then_some(Answer::Waiting { asked: false })
    }

    /// None means that it has to wait.
    pub fn answer(&mut self, site: &mut Site, ask: &Ask, sources: &Sources) -> Option<Result<Answer>> {
        let (over, database) =
            (Some(Err(Fault::Restart("the session has ended".into()))), self.members[site.members[0]].database);
        let branches = |member: usize, from: Position, until: Position| {
            let entries = sources.all[member].stream.iter().filter(move |entry| (from..until).contains(&entry.at));
            entries.filter_map(|entry| Some((entry.at, entry.branch.clone()?)))
        };
        Some(Ok(match ask {
            Ask::Tail(stretches) => {
                let tail = |member: &usize| {
                    let stretch = &stretches[&self.names[*member]];
                    let wanted = |branch: &Branch| stretch.only.as_ref().is_none_or(|ids| ids.contains(&branch.id));
                    (
                        self.names[*member].clone(),
                        branches(*member, stretch.from, stretch.until)
                            .map(|(_, branch)| branch)
                            .filter(wanted)
                            .collect(),
                    )
                };
                Answer::Tail(site.members.iter().map(tail).collect())
            }
            Ask::Head { until, wanted } => {
                let mut heads = ByMember::<Head>::new();
                for (member, last) in &site.cuts {
                    let (head, until) =
                        (heads.entry(self.names[*member].clone()).or_default(), until[&self.names[*member]]);
                    branches(*member, last.position, until)
                        .filter(|(at, _)| !last.covers(*at))
                        .for_each(|(_, branch)| head.add(branch, wanted));
                }
                Answer::Head(heads)
            }
            _ if self.is_cut_off(site) => return over,
            Ask::Settle(ledger) => {
                site.connected = true;
                site.members.iter().for_each(|member| self.members[*member].session = Some(site.id));
                let here = |prepared: &Transaction| {
                    prepared.cuts.keys().any(|member| self.members[*member].database == database)
                };
                let ended: Vec<_> = self
                    .prepared
                    .extract_if(.., |prepared| here(prepared) && ledger.verdict(prepared.round).is_some())
                    .collect();
                for prepared in ended {
                    match ledger.verdict(prepared.round) {
                        Some(true) => self.commit(sources, prepared),
                        _ => self.outcomes.push((prepared.round, false)),
                    }
                }
                for member in &site.members {
                    let member = &mut self.members[*member];
                    if member.fence > ledger.open {
                        return over;
                    }
                    member.fence = if member.cut.is_some() { ledger.open } else { 0 };
                }
                Answer::Settled { database: database.to_string() }
            }
            Ask::Ready { .. } if site.members.iter().any(|member| self.members[*member].epoch > site.epoch) => {
                return over;
            }
            Ask::Ready { .. } if self.is_locked(site) => return None,
            Ask::Ready { two_phase, .. } => {
                site.cuts = site
                    .members
                    .iter()
                    .map(|member| Some((*member, self.members[*member].cut.clone()?)))
                    .collect::<Option<_>>()?;
                site.members.iter().for_each(|member| self.members[*member].epoch = site.epoch);
                site.two_phase = *two_phase;
                Answer::Ready { copied: site.members.iter().any(|member| self.members[*member].sync_point == 0) }
            }
            Ask::Apply { .. } if self.is_locked(site) => return None,
            Ask::Apply { .. }
                if site.cuts.iter().any(|(member, cut)| self.members[*member].cut.as_ref() != Some(cut)) =>
            {
                return over;
            }
            Ask::Apply { round, cuts } => {
                let cuts = site.members.iter().map(|member| (*member, cuts[&self.names[*member]].clone())).collect();
                let transaction = site.open.insert(Transaction { round: *round, cuts });
                self.prepared.extend(site.two_phase.then(|| transaction.clone()));
                Answer::Applied
            }
            Ask::Commit => {
                let transaction = site.open.take().unwrap();
                let own = |prepared: &mut Transaction| {
                    (prepared.round, &prepared.cuts) == (transaction.round, &transaction.cuts)
                };
                if site.two_phase && self.prepared.extract_if(.., own).count() == 0 {
                    return over;
                }
                (site.cuts, site.told) = (transaction.cuts.clone(), false);
                self.commit(sources, transaction);
                Answer::Committed { copies: false }
            }
            Ask::Open { .. } | Ask::Close => unreachable!("these are for agents"),
        }))
    }

    /// Whether the targets together show each global transaction wholly or not at all, and nothing without its past.
    pub fn check_whole(&self, sources: &Sources) -> Result<(), String> {
        let mut shown = BTreeMap::<&String, BTreeSet<usize>>::new();
        for (number, (member, source)) in self.members.iter().zip(&sources.all).enumerate() {
            let mut first_missing = None;
            for entry in source.stream.iter().filter(|entry| entry.commits()) {
                match (member.rows.contains(&entry.at), &entry.branch) {
                    (false, _) => first_missing = first_missing.or(Some(entry.at)),
                    (true, Some(Branch { id, fate: Fate::Committed { prepared, .. }, .. }))
                        if first_missing.is_none_or(|missing| missing > *prepared) =>
                    {
                        shown.entry(id).or_default().insert(number);
                    }
                    (true, None) if first_missing.is_none() => {}
                    (true, _) => {
                        return Err(format!("member {number} shows the commit at {} without its past", entry.at));
                    }
                }
            }
        }
        shown
            .into_iter()
            .find(|(id, members)| sources.written[*id] != *members)
            .map_or(Ok(()), |(id, _)| Err(format!("{id} is split")))
    }
}
