//! How the cluster's state takes in definitions, and the operators' commands to groups. No I/O.

use serde::{Deserialize, Serialize};
use syncline_common::control::{Order, Stop};
use syncline_common::definition::{Definitions, Label};
use syncline_common::round::Course;
use syncline_common::{Fault, Result, Side};

use super::group::{Disabled, Group};
use super::{Cluster, Link, unknown};

const MAX_LINKS: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Steering {
    /// Changes nothing if the group is running or paused.
    Start,
    Stop,
    Pause,
    Resume,
    Disable,
    /// With `go_on`, its members are started.
    Forget {
        go_on: bool,
    },
}

fn unsettled(name: &Label) -> Fault {
    Fault::Refused(format!(
        "group {name} may have a round under way: first run `syncline stop --group {name}`, while it is served as it was defined"
    ))
}

impl Cluster {
    pub fn definitions(&self) -> Definitions {
        Definitions {
            links: self.links.iter().map(|(name, link)| (name.clone(), link.definition.clone())).collect(),
            groups: self.groups.iter().map(|(name, group)| (name.clone(), group.definition.clone())).collect(),
        }
    }

    pub fn group(&self, name: &Label) -> Result<&Group> {
        self.groups.get(name).ok_or_else(|| unknown("group", name, self.groups.keys()))
    }

    /// The group that a link moves with, if any.
    pub fn group_of(&self, link: &Label) -> Option<(&Label, &Group)> {
        self.groups.iter().find(|(_, group)| group.binds() && group.definition.links.contains(link))
    }

    /// The links that must share a node with this one, itself included.
    pub fn companions<'a>(&'a self, link: &'a Label, side: Side) -> &'a [Label] {
        let group = self.group_of(link).filter(|_| side == Side::Target);
        let site = group.and_then(|(_, group)| group.sites.iter().find(|site| site.contains(link)));
        site.map_or(std::slice::from_ref(link), Vec::as_slice)
    }

    pub(super) fn define(&mut self, definitions: Definitions) -> Result<()> {
        for (name, definition) in definitions.links {
            if let Some(link) = self.links.get_mut(&name) {
                if std::mem::replace(&mut link.definition, definition).target != link.definition.target {
                    self.groups
                        .values_mut()
                        .filter(|group| group.definition.links.contains(&name))
                        .for_each(Group::regroup);
                }
            } else {
                let (id, (agent, worker, established, origin, replace, orders, retiring)) =
                    (self.new_life(&name), Default::default());
                self.links.insert(
                    name,
                    Link {
                        id,
                        definition,
                        agent,
                        worker,
                        established,
                        origin,
                        replace,
                        running: true,
                        orders,
                        retiring,
                        cut_over: None,
                        reversal: None,
                    },
                );
            }
        }
        if self.links.len() > MAX_LINKS {
            return Err(Fault::Usage(format!("a cluster takes at most {MAX_LINKS} links")));
        }
        for (name, definition) in definitions.groups {
            let Some(group) = self.groups.get_mut(&name) else {
                let group = Group::new(self.new_life(&name), definition);
                self.groups.insert(name.clone(), group);
                self.bring_along(&name)?;
                continue;
            };
            let before = std::mem::replace(&mut group.definition, definition).links;
            // Only the group can end what it has prepared on a member's target.
            if !group.settled && before.iter().any(|member| !group.definition.links.contains(member)) {
                return Err(unsettled(&name));
            } else if before != group.definition.links {
                group.regroup();
                self.bring_along(&name)?;
            }
        }
        self.definitions().check_groups().map_err(Fault::Usage)
    }

    /// Has each member run, or not, as its group does.
    fn bring_along(&mut self, name: &Label) -> Result<()> {
        let group = self.group(name)?;
        let (runs, members) = (group.course != Course::Stopped, group.definition.links.clone());
        for member in members.iter().filter(|_| self.groups[name].binds()).collect::<Vec<_>>() {
            if self.links.get(member).is_some_and(|link| link.running != runs && !link.retiring) {
                self.order(member, if runs { Order::Start } else { Order::Stop(Stop::Force) })?;
            }
        }
        Ok(())
    }

    pub(super) fn steer(&mut self, name: &Label, steering: Steering) -> Result<()> {
        let members = self.group(name)?.definition.links.clone();
        let group = self.groups.get_mut(name).expect("it has just been found");
        let halted = !matches!(group.course, Course::Running | Course::Paused);
        match steering {
            Steering::Disable if group.binds() => group.disabled = Disabled::FromNextStart,
            Steering::Forget { go_on } if group.settled => {
                self.groups.remove(name);
                members.iter().filter(|_| go_on).try_for_each(|member| self.order(member, Order::Start))?;
            }
            Steering::Forget { .. } => return Err(unsettled(name)),
            _ if !group.binds() => {}
            Steering::Start if halted => {
                match group.disabled {
                    Disabled::No => group.steer(Course::Running),
                    _ if group.settled => (group.course, group.disabled) = (Course::Stopped, Disabled::Yes),
                    _ => return Err(Fault::Restart(format!("group {name} has not yet settled its last round"))),
                }
                // An order also gives a member that has failed another try.
                members.iter().try_for_each(|member| self.order(member, Order::Start))?;
            }
            Steering::Stop => {
                group.steer(Course::Stopped);
                self.bring_along(name)?;
            }
            Steering::Pause | Steering::Resume if halted => {
                return Err(Fault::Refused(format!(
                    "group {name} is not running: run `syncline start --group {name}`"
                )));
            }
            Steering::Pause => group.steer(Course::Paused),
            Steering::Resume if !group.runs() => group.steer(Course::Running),
            Steering::Start | Steering::Resume | Steering::Disable => {}
        }
        Ok(())
    }

    /// A group whose members have all been given a new life starts afresh with them.
    pub(super) fn renew_groups(&mut self, renewed: &[Label]) {
        for group in self
            .groups
            .values_mut()
            .filter(|group| group.definition.links.iter().all(|member| renewed.contains(member)))
        {
            group.regroup();
            group.steer(Course::Running);
            (group.disabled, group.unmatched_branches) = (Disabled::No, 0);
        }
    }

    pub(super) fn forget(&mut self, name: &Label) {
        if self.links.extract_if(.., |own, link| own == name && link.retiring).count() > 0 {
            for group in self.groups.values_mut().filter(|group| group.definition.links.contains(name)) {
                group.definition.links.retain(|member| member != name);
                group.regroup();
            }
            self.groups.retain(|_, group| !group.definition.links.is_empty());
        }
    }
}
