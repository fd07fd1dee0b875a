//! The messages by which people command a cluster, and its leader directs the nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::conflict::{ChangeId, Keep};
use crate::definition::import::{Code, Method, OnGap};
use crate::definition::{Definitions, Label, Link};
use crate::identity::{Authority, Der, MemberId, Role};
use crate::round::Membership;
use crate::supply::Examination;
use crate::transport::Contact;
use crate::{Fault, Position, Side};

/// Each variant names the type of its answer, if it has one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToCoordinator {
    /// `Whereabouts`
    Locate,
    Raft(#[serde(with = "serde_bytes")] Vec<u8>),
    /// `Welcome`
    Join {
        name: Label,
        address: Option<String>,
        public_key: Der,
        proof: Der,
    },
    /// A node says where it listens.
    Announce {
        address: String,
    },
    /// `Der`, a certificate.
    Renew {
        public_key: Der,
    },
    /// A node says that a link's slot and its row on the target both exist, as far as they are at this site.
    Established {
        link: String,
    },
    /// An agent says whose queue files a link has begun to load.
    Adopt {
        link: String,
        origin: String,
    },
    /// `Found`
    Find {
        link: Label,
        side: Side,
    },
    /// `Status`. Any coordinator answers, if need be from what it last knew.
    Status,
    /// `Definitions`
    Definitions,
    /// `Vec<Unmet>`: what the databases have against a link's rules.
    Examine {
        name: Label,
        link: Box<Link>,
    },
    /// `String`
    Token {
        role: Role,
        lifetime: Duration,
    },
    /// Returns once the links' targets show all that their sources had committed.
    Wait {
        links: Vec<Label>,
    },
    /// `Conflicts`
    Conflicts {
        link: Label,
    },
    /// `Vec<Waiting>`
    Waiting {
        link: Label,
        limit: usize,
    },
    /// As a command. `Vec<String>`: what is left to do in a database that is gone, or with `force` cannot be cleaned.
    Drop {
        id: u64,
        link: Label,
        force: bool,
    },
    /// A command takes effect once, however often its `id` is sent.
    Command {
        id: u64,
        command: Command,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Apply(Definitions),
    /// No name means every link.
    Start {
        links: Vec<Label>,
    },
    /// Forgets where the links were, and copies their sources again.
    /// Without `force`, changes that are not yet imported make it refuse.
    Initialize {
        links: Vec<Label>,
        force: bool,
    },
    Stop {
        links: Vec<Label>,
        manner: Manner,
    },
    Group {
        group: Label,
        command: GroupCommand,
    },
    Pause {
        link: Label,
        at_event: bool,
    },
    Resume {
        link: Label,
        method: Option<Method>,
    },
    Event {
        link: Label,
        code: Code,
    },
    Resolve {
        link: Label,
        keep: Keep,
    },
    /// Defines the link that will lead back. It stands by until `link` is cut over.
    Reverse {
        link: Label,
        name: Label,
        definition: Box<Link>,
    },
    /// Lets the source of a link that has been cut over take writes again.
    Unseal {
        link: Label,
    },
    /// Ends a link whose source is fenced. `at` is where the target's log ended then.
    CutOver {
        link: Label,
        at: Position,
    },
    Drain {
        node: Label,
        draining: bool,
    },
    Remove {
        member: Label,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum GroupCommand {
    Start,
    Stop(Manner),
    Pause,
    Resume,
    Sync,
    /// From its next start until it is initialized, its members run alone.
    Disable,
    /// Forgets the group. Its members go on alone.
    Drop,
}

/// How a stop goes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Manner {
    pub when: When,
    /// How long a drained stop waits for the source's last changes to be received.
    pub reception: Option<Duration>,
    /// Whether a group's drained stop asks for a last sync point.
    pub syncs: bool,
}

impl Manner {
    pub fn of(when: When) -> Self {
        Self { when, reception: None, syncs: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum When {
    Drained,
    Event,
    Immediate,
    Force,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// Once import has reached this position.
    Drained(Position),
    Event,
    Immediate,
    Force,
}

/// What a command asks of a link's worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Start,
    Stop(Stop),
    Pause { at_event: bool },
    Resume(Option<Method>),
    Resolve(ChangeId, Keep),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Whereabouts {
    /// Whether a quorum has just confirmed this coordinator as its leader.
    pub leads: bool,
    pub coordinators: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub certificate: Der,
    /// For a coordinator.
    pub authority: Option<Authority>,
}

/// What makes a link the way back from a cutover.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reversal {
    pub of: Label,
    /// What lies before this in its source's log came from its target. With none, it stands by.
    pub from: Option<Position>,
}

/// How a command reaches one side of a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    pub node: Contact,
    pub id: String,
    pub cut_over: Option<Position>,
    pub reversal: Option<Reversal>,
}

/// A link, as one of its two nodes sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub name: Label,
    /// Names this life of the link in this cluster: its slot, its publication, its rows and its queues.
    pub id: String,
    pub definition: Link,
    /// Rises whenever this side of the link moves to another node.
    pub epoch: u64,
    /// The node on the link's other side.
    pub partner: Option<Contact>,
    /// Whether both databases must already know the link.
    pub established: bool,
    /// Whether the first copy replaces the target's rows, whatever the definition says.
    pub replace: bool,
    /// False from an order to stop, other than at an event, until one to start.
    pub running: bool,
    /// The latest orders, under rising numbers. Each also gives a link that has failed another try.
    pub orders: Vec<(u64, Order)>,
    pub group: Option<Membership>,
    /// The id of the link whose queue files it loads.
    pub origin: Option<String>,
    #[serde(default)]
    pub reversal: Option<Reversal>,
    /// The link is being dropped or initialized, or has been cut over, so nothing works on it.
    pub retiring: bool,
}

impl Assignment {
    pub fn last_order(&self) -> u64 {
        self.orders.last().map_or(0, |(number, _)| *number)
    }

    pub fn remedy(&self, fault: &Fault) -> Option<String> {
        fault.remedy_in(&self.name, self.group.as_ref().map(|member| &*member.group))
    }

    /// Whether a source that has lost its part of the link stops it.
    pub fn source_must_know(&self) -> bool {
        self.established && self.definition.import.on_gap == OnGap::Stop
    }
}

/// The name of the slot and the publication of the link with this id. It needs no quoting.
pub fn slot_name(link: &str) -> String {
    format!("syncline_{link}")
}

/// What the leader tells an agent or a worker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub version: u64,
    pub coordinators: Vec<String>,
    pub revoked: BTreeSet<MemberId>,
    pub links: Vec<Assignment>,
    /// The ids of the links that other nodes serve.
    pub elsewhere: BTreeSet<String>,
}

/// To an agent or a worker, whose own requests are `R`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToNode<R> {
    /// `u64`, the version of the view in force. With no view, this only asks whether the node is up.
    Sync(Option<View>),
    /// A `Reported` for each link, by id.
    Report,
    /// Removes what a retiring link made in this node's database.
    Undo {
        link: String,
        fence: Lifting,
    },
    Link {
        link: String,
        request: R,
    },
    /// `Examined`
    Examine(Box<Examination>),
    /// Opens a manager's conversation with members of its group: `Ask`s go there, and `Answer`s come back.
    Converse {
        links: Vec<String>,
    },
}

/// How much of a cutover's fence goes when a link is undone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lifting {
    Nothing,
    Seal,
    All,
}

impl std::fmt::Display for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names = |links: &[Label]| crate::pg::quote::join(links, " ");
        match self {
            Command::Apply(definitions) => write!(f, "apply {}", crate::pg::quote::join(definitions.links.keys(), " ")),
            Command::Start { links } => write!(f, "start {}", names(links)),
            Command::Initialize { links, .. } => write!(f, "start --init {}", names(links)),
            Command::Stop { links, manner } => write!(f, "stop {} ({:?})", names(links), manner.when),
            Command::Group { group, command: GroupCommand::Stop(manner) } => {
                write!(f, "stop --group {group} ({:?})", manner.when)
            }
            Command::Group { group, command } => write!(f, "{} --group {group}", format!("{command:?}").to_lowercase()),
            Command::Pause { link, at_event } => {
                write!(f, "pause {link}{}", if *at_event { " --at-event" } else { "" })
            }
            Command::Resume { link, .. } => write!(f, "resume {link}"),
            Command::Event { link, code } => write!(f, "event {link} {}", code.0),
            Command::Resolve { link, keep } => write!(f, "resolve {link} (keep the {keep:?})"),
            Command::Reverse { link, name, .. } => write!(f, "cutover {link} --reverse, by {name}"),
            Command::Unseal { link } => write!(f, "cutover back to the source of {link}"),
            Command::CutOver { link, .. } => write!(f, "cutover {link}"),
            Command::Drain { node, draining } => {
                write!(f, "node drain {node}{}", if *draining { "" } else { " --cancel" })
            }
            Command::Remove { member } => write!(f, "node remove {member}"),
        }
    }
}
