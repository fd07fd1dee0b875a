//! The cluster's state, and the operations that Raft orders on it. No I/O.

mod cutover;
mod definitions;
pub mod group;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use syncline_common::control::{Assignment, Order, Reversal, Stop, View};
use syncline_common::definition::{self, Definitions, Label};
use syncline_common::identity::{Der, MemberId, Role};
use syncline_common::round::Membership;
use syncline_common::transport::Contact;
use syncline_common::{Fault, Position, Result, Side};

pub use self::definitions::Steering;
use self::group::{Decision, Group};

/// Commands whose ids are remembered, so that one that is sent again does nothing.
const REMEMBERED: usize = 1000;
/// A link's latest orders. Its worker obeys each at once, unless it is down.
const KEPT_ORDERS: usize = 64;

/// A survivor may lack the last operations before its quorum was lost, so its counters leap past any that they used.
const RECOVERY_LEAP: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    pub role: Role,
    pub address: Option<String>,
    /// The key that it joined with.
    pub public_key: Der,
    pub draining: bool,
}

/// Where one side of a link runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub node: Option<MemberId>,
    /// The node that it left, whose queue may still be needed.
    pub previous: Option<MemberId>,
    pub epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub id: String,
    pub definition: definition::Link,
    pub agent: Seat,
    pub worker: Seat,
    pub established: bool,
    pub origin: Option<String>,
    pub replace: bool,
    pub running: bool,
    pub orders: Vec<(u64, Order)>,
    pub retiring: bool,
    /// Where the target's log ended when the source was fenced. Such a link is retiring, and only its fence is left.
    pub cut_over: Option<Position>,
    pub reversal: Option<Reversal>,
}

impl Link {
    pub fn seat(&self, side: Side) -> Seat {
        match side {
            Side::Source => self.agent,
            Side::Target => self.worker,
        }
    }

    fn seat_mut(&mut self, side: Side) -> &mut Seat {
        match side {
            Side::Source => &mut self.agent,
            Side::Target => &mut self.worker,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub link: Label,
    pub side: Side,
    /// The move is void unless the seat is still at this epoch.
    pub from_epoch: u64,
    pub to: MemberId,
    /// Whether it goes back for its old queue.
    pub back: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    /// Lets one token be used, until it expires or its issuer is removed. Times are in seconds since the Unix epoch.
    Invite {
        token: MemberId,
        issuer: MemberId,
        now: u64,
        expires: u64,
    },
    Join {
        name: Label,
        member: Member,
        by_token: bool,
    },
    Announce {
        member: MemberId,
        address: String,
    },
    Drain {
        node: Label,
        draining: bool,
    },
    Remove {
        member: Label,
    },
    Apply(Definitions),
    Place(Vec<Move>),
    Established {
        link: String,
    },
    Adopt {
        link: String,
        origin: String,
    },
    Order(Vec<(Label, Order)>),
    Steer {
        group: Label,
        steering: Steering,
    },
    /// `group` is an id.
    Decide {
        group: String,
        round: u64,
        decision: Decision,
    },
    /// Ends all work on links, so that they can be undone, unless the command has been completed meanwhile.
    Retire {
        links: Vec<Label>,
        command: u64,
    },
    /// Defines the link that leads back, standing by.
    Reverse {
        link: Label,
        name: Label,
        definition: Box<definition::Link>,
    },
    CutOver {
        link: Label,
        at: Position,
    },
    /// Lets the link that stands by for this one begin.
    TurnBack {
        link: Label,
    },
    /// Removes a retiring link.
    Forget {
        link: Label,
    },
    /// Gives retiring links a new life.
    Renew {
        links: Vec<Label>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    /// The id of the command that it completes.
    pub command: Option<u64>,
    pub operation: Operation,
}

impl std::fmt::Display for Proposal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.operation)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub id: u32,
    /// Rises with every change, except as rounds go by.
    pub version: u64,
    pub members: BTreeMap<Label, Member>,
    pub revoked: BTreeSet<MemberId>,
    pub links: BTreeMap<Label, Link>,
    pub groups: BTreeMap<Label, Group>,
    /// Unused tokens, each with its issuer and its expiry.
    invitations: BTreeMap<MemberId, (MemberId, u64)>,
    lives: u64,
    orders: u64,
    done: VecDeque<u64>,
}

pub fn role_for(side: Side) -> Role {
    match side {
        Side::Source => Role::Agent,
        Side::Target => Role::Worker,
    }
}

fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a Label>) -> Fault {
    let hint = definition::nearest(name, known.map(|name| &**name))
        .map_or(String::new(), |meant| format!("; is {meant} meant?"));
    Fault::Usage(format!("there is no {what} named {name}{hint}"))
}

impl Cluster {
    pub fn found(id: u32, name: Label, founder: Member) -> Self {
        Self { id, version: 1, members: [(name, founder)].into(), ..Self::default() }
    }

    pub fn is_done(&self, command: u64) -> bool {
        self.done.contains(&command)
    }

    /// An operation that is refused changes nothing.
    pub fn apply(&mut self, proposal: Proposal) -> Result<()> {
        if proposal.command.is_some_and(|command| self.is_done(command)) {
            return Ok(());
        }
        if matches!(&proposal.operation, Operation::Decide { decision, .. } if !decision.concerns_nodes()) {
            return self.perform(proposal.operation);
        }
        let mut next = self.clone();
        next.perform(proposal.operation)?;
        next.version += u64::from(next != *self);
        next.done.extend(proposal.command);
        next.done.drain(..next.done.len().saturating_sub(REMEMBERED));
        *self = next;
        Ok(())
    }

    fn perform(&mut self, operation: Operation) -> Result<()> {
        match operation {
            Operation::Invite { token, issuer, now, expires } => {
                self.invitations.retain(|_, (_, expires)| *expires >= now);
                self.invitations.insert(token, (issuer, expires));
            }
            Operation::Join { name, member, by_token } => self.join(name, member, by_token)?,
            Operation::Announce { member, address } => {
                self.members
                    .values_mut()
                    .filter(|one| one.id == member)
                    .for_each(|one| one.address = Some(address.clone()));
            }
            Operation::Drain { node, draining } => {
                self.member(&node)?;
                self.members.entry(node).and_modify(|member| member.draining = draining);
            }
            Operation::Remove { member } => {
                let Member { id, role, .. } = *self.member(&member)?;
                if role == Role::Coordinator && self.coordinators().len() == 1 {
                    return Err(Fault::Refused(format!("{member} is the last coordinator: add another first")));
                }
                self.expel(|member| member.id == id);
            }
            Operation::Apply(definitions) => self.define(definitions)?,
            Operation::Steer { group, steering } => self.steer(&group, steering)?,
            Operation::Decide { group, round, decision } => self.decide(&group, round, decision)?,
            Operation::Place(moves) => {
                for Move { link, side, from_epoch, to, back } in
                    moves.into_iter().filter(|one| !self.revoked.contains(&one.to))
                {
                    let seat = self.links.get_mut(&link).map(|link| link.seat_mut(side));
                    if let Some(seat) = seat.filter(|seat| seat.epoch == from_epoch) {
                        *seat = Seat { node: Some(to), previous: seat.node.filter(|_| !back), epoch: from_epoch + 1 };
                    }
                }
            }
            Operation::Established { link } => {
                self.links.values_mut().filter(|one| one.id == link).for_each(|link| link.established = true);
            }
            Operation::Adopt { link, origin } => {
                let link = self.links.values_mut().find(|one| one.id == link);
                if link.is_none_or(|link| *link.origin.get_or_insert(origin.clone()) != origin) {
                    return Err(Fault::Refused("the link has meanwhile loaded another's files".into()));
                }
            }
            Operation::Order(orders) => orders.into_iter().try_for_each(|(name, order)| self.order(&name, order))?,
            Operation::Retire { command, .. } if self.is_done(command) => {}
            Operation::Retire { links, .. } => {
                for name in self.named(&links)? {
                    self.links.entry(name).and_modify(|link| (link.retiring, link.cut_over) = (true, None));
                }
            }
            Operation::Forget { link } => self.forget(&link),
            Operation::Reverse { link, name, definition } => self.reverse(link, name, *definition)?,
            Operation::CutOver { link, at } => self.cut_over(&link, at)?,
            Operation::TurnBack { link } => self.turn_back(&link)?,
            Operation::Renew { links } => {
                self.renew_groups(&links);
                for name in links {
                    let id = self.new_life(&name);
                    if let Some(link) = self.links.get_mut(&name).filter(|link| link.retiring) {
                        (link.id, link.established, link.replace, link.running, link.retiring) =
                            (id, false, true, true, false);
                        link.orders.clear();
                        link.origin = None;
                    }
                }
            }
        }
        Ok(())
    }

    fn decide(&mut self, id: &str, round: u64, decision: Decision) -> Result<()> {
        let group = self.groups.values_mut().find(|group| group.id == id);
        group.ok_or_else(|| Fault::Restart("the group has been dropped".into()))?.decide(round, decision)
    }

    fn join(&mut self, name: Label, member: Member, by_token: bool) -> Result<()> {
        let same = |known: &Member| (known.id, &known.public_key) == (member.id, &member.public_key);
        if self.members.get(&name).is_some_and(same) {
            return Ok(());
        } else if self.revoked.contains(&member.id) || self.by_id(member.id).is_some() {
            return Err(Fault::Refused("the token has already been used: make a new one with `syncline token`".into()));
        } else if by_token
            && self.invitations.remove(&member.id).is_none_or(|(issuer, _)| self.revoked.contains(&issuer))
        {
            return Err(Fault::Refused(
                "the token is void, since whoever made it has been removed: make a new one".into(),
            ));
        } else if self.members.contains_key(&name) {
            let remedy = format!("choose another --name, or first run `syncline node remove {name}`");
            return Err(Fault::Refused(format!("the cluster already has a member named {name}: {remedy}")));
        }
        self.members.insert(name, member);
        Ok(())
    }

    fn expel(&mut self, chosen: impl Fn(&Member) -> bool) {
        self.revoked.extend(self.members.extract_if(.., |_, member| chosen(member)).map(|(_, member)| member.id));
        for seat in self.links.values_mut().flat_map(|link| [&mut link.agent, &mut link.worker]) {
            seat.node.take_if(|node| self.revoked.contains(node));
        }
    }

    /// Makes `survivor` the only coordinator.
    pub fn recover(&mut self, survivor: MemberId) {
        self.expel(|member| member.role == Role::Coordinator && member.id != survivor);
        for link in self.links.values_mut() {
            [&mut link.agent.epoch, &mut link.worker.epoch].into_iter().for_each(|epoch| *epoch += RECOVERY_LEAP);
        }
        self.groups.values_mut().for_each(|group| group.ledger.open += RECOVERY_LEAP);
        self.orders += RECOVERY_LEAP;
        (self.version, self.lives) = (self.version + RECOVERY_LEAP, self.lives + RECOVERY_LEAP);
    }

    /// An id that is fit for the name of a slot, and that no other link in any cluster has.
    fn new_life(&mut self, name: &Label) -> String {
        self.lives += 1;
        let plain = name.chars().take(20).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' });
        format!("{}_{:08x}_{}", plain.collect::<String>(), self.id, self.lives)
    }

    fn order(&mut self, name: &Label, order: Order) -> Result<()> {
        self.in_service(name)?;
        let Some(link) = self.links.get_mut(name).filter(|link| !link.retiring) else {
            let remedy = format!("finish with `syncline drop {name}` or `syncline start {name} --init`");
            return Err(Fault::Refused(format!("link {name} is partly undone: {remedy}")));
        };
        link.running = match order {
            Order::Start => true,
            Order::Stop(stop) if stop != Stop::Event => false,
            _ => link.running,
        };
        self.orders += 1;
        link.orders.push((self.orders, order));
        link.orders.drain(..link.orders.len().saturating_sub(KEPT_ORDERS));
        Ok(())
    }

    /// The names as given if they all exist, or with none given, those of all links.
    pub fn named(&self, names: &[Label]) -> Result<Vec<Label>> {
        match names.iter().find(|name| !self.links.contains_key(*name)) {
            Some(name) => Err(unknown("link", name, self.links.keys())),
            None if names.is_empty() => Ok(self.links.keys().cloned().collect()),
            None => Ok(names.into()),
        }
    }

    pub fn member(&self, name: &Label) -> Result<&Member> {
        self.members.get(name).ok_or_else(|| unknown("node", name, self.members.keys()))
    }

    pub fn by_id(&self, id: MemberId) -> Option<(&Label, &Member)> {
        self.members.iter().find(|(_, member)| member.id == id)
    }

    pub fn contact(&self, id: Option<MemberId>) -> Option<Contact> {
        let (name, member) = self.by_id(id?)?;
        Some(Contact { id: member.id, name: name.clone(), address: member.address.clone()? })
    }

    pub fn coordinators(&self) -> Vec<String> {
        let addresses = self.members.values().filter(|member| member.role == Role::Coordinator);
        addresses.filter_map(|member| member.address.clone()).collect()
    }

    pub fn load(&self, node: MemberId) -> usize {
        self.links.values().filter(|link| [link.agent.node, link.worker.node].contains(&Some(node))).count()
    }

    /// A node learns only of the links that are placed on it.
    pub fn view(&self, node: MemberId) -> View {
        let mut view = View {
            version: self.version,
            coordinators: self.coordinators(),
            revoked: self.revoked.clone(),
            ..View::default()
        };
        for (name, link) in &self.links {
            let seats = [(link.agent, link.worker), (link.worker, link.agent)];
            let Some((own, other)) = seats.into_iter().find(|(own, _)| own.node == Some(node)) else {
                view.elsewhere.insert(link.id.clone());
                continue;
            };
            let Link { id, definition, established, origin, replace, running, orders, retiring, reversal, .. } =
                link.clone();
            let (name, epoch, partner) = (name.clone(), own.epoch, self.contact(other.node));
            let group = self.group_of(&name).map(|(group, Group { id, course, ledger, .. })| Membership {
                group: group.clone(),
                id: id.clone(),
                course: course.clone(),
                ledger: *ledger,
            });
            view.links.push(Assignment {
                name,
                id,
                definition,
                epoch,
                partner,
                established,
                replace,
                running,
                orders,
                group,
                origin,
                reversal,
                retiring,
            });
        }
        view
    }
}
