//! Source databases, and applications that commit across them a step at a time.

use std::collections::{BTreeMap, BTreeSet};

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use syncline_common::Position;
use syncline_common::round::{Branch, Fate, Global};

/// What a member's stream holds. A commit with no branch is a local transaction.
#[derive(Clone, Debug)]
pub struct Entry {
    pub at: Position,
    pub branch: Option<Branch>,
}

impl Entry {
    pub fn commits(&self) -> bool {
        self.branch.as_ref().is_none_or(|branch| branch.fate != Fate::RolledBack)
    }
}

#[derive(Default)]
pub struct Source {
    pub end: Position,
    pub stream: Vec<Entry>,
    /// Where each was prepared. One that wrote nothing never shows in the stream.
    pub in_doubt: BTreeMap<String, Option<Position>>,
}

impl Source {
    pub fn write(&mut self) -> Position {
        self.end.0 += 10;
        Position(self.end.0 - 10)
    }
}

/// A global transaction under way: the members that it has yet to prepare on, and to end on.
struct Client {
    id: String,
    to_prepare: Vec<usize>,
    to_end: Vec<usize>,
    commits: bool,
    /// One that is slow stays in doubt across rounds.
    haste: f64,
}

#[derive(Default)]
pub struct Sources {
    pub all: Vec<Source>,
    clients: Vec<Client>,
    /// The members that each global transaction wrote on.
    pub written: BTreeMap<String, BTreeSet<usize>>,
    begun: usize,
}

impl Sources {
    pub fn is_quiet(&self) -> bool {
        self.clients.is_empty()
    }

    pub fn begin(&mut self, random: &mut SmallRng) {
        let mut members: Vec<usize> = (0..self.all.len()).collect();
        members.shuffle(random);
        if random.random_bool(0.2) || self.clients.len() >= 6 {
            let source = &mut self.all[members[0]];
            let at = source.write();
            return source.stream.push(Entry { at, branch: None });
        }
        members.truncate(random.random_range(2..=members.len()));
        let mut to_end = members.clone();
        to_end.shuffle(random);
        self.begun += 1;
        let (commits, haste) = (random.random_bool(0.85), if random.random_bool(0.2) { 0.15 } else { 1.0 });
        self.clients.push(Client { id: format!("g{}", self.begun), to_prepare: members, to_end, commits, haste });
    }

    pub fn go_on(&mut self, random: &mut SmallRng) {
        if self.clients.is_empty() {
            return;
        }
        let chosen = random.random_range(0..self.clients.len());
        let client = &mut self.clients[chosen];
        if let Some(member) = client.to_prepare.pop() {
            let (source, writes) = (&mut self.all[member], random.random_bool(0.95));
            let prepared = source.write();
            source.in_doubt.insert(client.id.clone(), writes.then_some(prepared));
            self.written.entry(client.id.clone()).or_default().extend(writes.then_some(member));
        } else if let Some(member) = client.to_end.pop_if(|_| random.random_bool(client.haste)) {
            let (source, id) = (&mut self.all[member], client.id.clone());
            let at = source.write();
            if let Some(prepared) = source.in_doubt.remove(&id).flatten() {
                let fate = if client.commits { Fate::Committed { prepared, at } } else { Fate::RolledBack };
                source.stream.push(Entry { at, branch: Some(Branch { global: Global::of(&id, None), id, fate }) });
            }
        }
        self.clients.retain(|client| !client.to_end.is_empty());
    }
}
