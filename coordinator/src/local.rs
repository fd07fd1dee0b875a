//! For `syncline run`, whose one coordinator shares a process with its agent and its worker.

use std::collections::BTreeMap;
use std::time::Duration;

use syncline_common::definition::{Definitions, Label, Link};
use syncline_common::identity::{Der, Identity, Role};
use syncline_common::member::{Member, Stored};
use syncline_common::round::Course;
use syncline_common::{Fault, Result};

use crate::Coordinator;
use crate::cluster::group::Disabled;
use crate::cluster::{self, Operation, Steering};

pub struct StoredLink {
    pub id: String,
    pub definition: Link,
    pub established: bool,
    /// Whether `start --init` began this life of it.
    pub initialized: bool,
    /// The link that a cutover made it the way back for.
    pub reverses: Option<Label>,
}

impl Coordinator {
    /// Waits until this coordinator leads. Returns the links that it holds.
    pub async fn lead_alone(&self) -> Result<BTreeMap<Label, StoredLink>> {
        if self.cluster().coordinators().len() != 1 {
            return Err(Fault::Refused("this data folder belongs to a cluster: use `syncline coordinator`".into()));
        }
        while self.confirmed().await.is_err() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.announce(self.member.identity.id, self.address.clone()).await?;
        let stored = |(name, link): (&Label, &cluster::Link)| {
            (
                name.clone(),
                StoredLink {
                    id: link.id.clone(),
                    definition: link.definition.clone(),
                    established: link.established,
                    initialized: link.replace,
                    reverses: link.reversal.as_ref().map(|reversal| reversal.of.clone()),
                },
            )
        };
        Ok(self.cluster().links.iter().map(stored).collect())
    }

    /// Credentials for this process's own agent or worker.
    pub fn local_credentials(&self, role: Role) -> Result<Stored> {
        let id = self.member.identity.id.wrapping_add(role as u64);
        let identity = Identity { id, role, name: role.word().parse().ok() };
        let credentials = self.authority.credentials(&identity, None, vec![self.address.clone()])?;
        Ok(Stored { credentials, authority: Some(self.authority.clone()) })
    }

    pub async fn admit(&self, node: &Member) -> Result<()> {
        let (Identity { id, role, .. }, address) = (node.identity.clone(), node.endpoint().address().to_string());
        if self.cluster().by_id(id).is_some() {
            return self.announce(id, address).await;
        }
        let member = cluster::Member { id, role, address: Some(address), public_key: Der(Vec::new()), draining: false };
        self.propose(None, Operation::Join { name: node.name(), member, by_token: false }).await
    }

    /// A group that has failed is tried again, as a link is whenever its process starts.
    pub async fn define(&self, definitions: Definitions) -> Result<()> {
        let cluster = self.cluster();
        if let Some(name) = cluster.groups.keys().find(|name| !definitions.groups.contains_key(name)) {
            let remedy = format!("define it again, or let its members go on alone with `syncline drop --group {name}`");
            return Err(Fault::Refused(format!("this data folder also holds group {name}: {remedy}")));
        } else if cluster.definitions() != definitions {
            self.propose(None, Operation::Apply(definitions)).await?;
        }
        for (name, group) in &cluster.groups {
            // What only the operator can judge, and a start that would disable the group, wait for a command.
            if matches!(group.course, Course::Failed { .. }) && !group.forewarned && group.disabled == Disabled::No {
                self.propose(None, Operation::Steer { group: name.clone(), steering: Steering::Start }).await?;
            }
        }
        Ok(())
    }

    /// Completes when the last link has been dropped. May be cancelled.
    pub async fn emptied(&self) {
        let _ = self.cluster.clone().wait_for(|cluster| cluster.links.is_empty()).await;
    }
}
