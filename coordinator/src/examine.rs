//! Checking a definition against its databases, through nodes that could serve it, before it is stored.

use syncline_common::control::ToNode;
use syncline_common::definition::{Label, Link};
use syncline_common::fault::Unmet;
use syncline_common::supply::{Examination, Examined};
use syncline_common::{Fault, Result, Side, lock};

use crate::Coordinator;
use crate::cluster::role_for;
use crate::placement::may_serve;

impl Coordinator {
    pub(crate) async fn examine(&self, name: &Label, definition: Link) -> Result<Vec<Unmet>> {
        let cluster = self.confirmed().await?;
        let (stored, down) = (cluster.links.get(name), lock(&self.hearing).liveness(&cluster).down);
        let (mut unmet, mut offer) = (Vec::new(), None);
        for side in [Side::Source, Side::Target] {
            let fit = cluster
                .members
                .iter()
                .filter(|(name, member)| may_serve(&definition, side, name, member) && !down.contains(&member.id));
            let node = fit
                .map(|(_, member)| member.id)
                .max_by_key(|id| stored.is_some_and(|link| link.seat(side).node == Some(*id)));
            let node = cluster
                .contact(node)
                .ok_or_else(|| Fault::Refused(format!("no {} that may serve it is up", role_for(side))))?;
            let id = stored.map(|link| link.id.clone()).unwrap_or_default();
            let request = ToNode::<()>::Examine(Box::new(Examination { id, definition: definition.clone(), offer }));
            // A fault that passes would only have the command ask again.
            let examined: Examined = self
                .member
                .endpoint()
                .call(&node, &request)
                .await
                .map_err(|fault| Fault::Refused(fault.to_string()))?;
            unmet.extend(examined.unmet);
            offer = examined.offer;
        }
        Ok(unmet)
    }
}
