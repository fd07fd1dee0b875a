//! Ending links, and having their nodes remove what they made in the databases.

use std::collections::BTreeSet;

use syncline_common::backoff::Backoff;
use syncline_common::control::{Lifting, Manner, Reversal, ToNode, When, slot_name};
use syncline_common::definition::Label;
use syncline_common::{Fault, Position, Result, Side};
use tokio::time::Instant;

use super::PATIENCE;
use crate::Coordinator;
use crate::cluster::{Operation, role_for};

/// What an operator must do on a side that was given up, should it come back.
fn left_on(side: Side, id: &str, fault: &Fault) -> String {
    let slot = slot_name(id);
    let sql = match side {
        Side::Source => format!(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{slot}';  -- it keeps the log
    DROP PUBLICATION IF EXISTS {slot};
    DROP FUNCTION IF EXISTS syncline.fence_{id} CASCADE;  -- lifts a cutover's fence
    DROP SEQUENCE IF EXISTS syncline.fence_{id};
    DO $$ BEGIN DELETE FROM syncline.source_links WHERE link = '{id}'; EXCEPTION WHEN undefined_table THEN NULL; END $$;
    -- The tables in syncline.identities keep REPLICA IDENTITY FULL. With no link left: DROP SCHEMA syncline CASCADE;"
        ),
        Side::Target => format!("DELETE FROM syncline.target_links WHERE link = '{id}';"),
    };
    format!("the {side} is left as it is: {fault}\n  if it comes back, run there:\n    {sql}")
}

impl Coordinator {
    /// Returns what is left to do.
    pub(crate) async fn drop_link(&self, command: u64, link: Label, force: bool) -> Result<Vec<String>> {
        let mut left = Vec::new();
        let forget = async {
            // A cutover that was killed may have left its way back standing by.
            let (cluster, standing_by) = (self.cluster(), Some(Reversal { of: link.clone(), from: None }));
            let standby =
                cluster.links.iter().find(|(_, other)| other.reversal == standing_by).map(|(name, _)| name.clone());
            let names: Vec<Label> = standby.iter().chain([&link]).cloned().collect();
            left = self.undo(command, &names, |fault| force || fault.is_gone()).await?;
            if let Some(link) = standby {
                self.propose(None, Operation::Forget { link }).await?;
            }
            Ok(Operation::Forget { link: link.clone() })
        };
        self.change(command, forget).await.map(|()| left)
    }

    /// Undoes all but the source's fence. Returns the operation that completes the command.
    pub(super) async fn cut_over(&self, name: &Label, at: Position) -> Result<Operation> {
        self.propose(None, Operation::CutOver { link: name.clone(), at }).await?;
        for side in [Side::Target, Side::Source] {
            self.undo_side(name, side, Lifting::Nothing).await.map_err(|fault| {
                Fault::Refused(format!("cannot undo link {name} on its {side}: {fault}\n  run the command again"))
            })?;
        }
        Ok(Operation::TurnBack { link: name.clone() })
    }

    /// A side is given up if its fault is one to `forgive`. Returns what is then left to do there.
    pub(super) async fn undo(
        &self,
        command: u64,
        names: &[Label],
        forgive: impl Fn(&Fault) -> bool,
    ) -> Result<Vec<String>> {
        let (cluster, mut left) = (self.cluster(), Vec::new());
        let groups: BTreeSet<&Label> = names.iter().filter_map(|name| Some(cluster.group_of(name)?.0)).collect();
        for group in groups {
            match self.stop_group(None, group, Manner::of(When::Force)).await {
                Err(fault @ Fault::Refused(_)) if forgive(&fault) => left.push(fault.to_string()),
                outcome => outcome?,
            }
        }
        self.propose(None, Operation::Retire { links: names.into(), command }).await?;
        for (name, side) in names.iter().flat_map(|name| [(name, Side::Source), (name, Side::Target)]) {
            match self.undo_side(name, side, Lifting::All).await {
                Err(fault) if forgive(&fault) => {
                    left.extend(cluster.links.get(name).map(|link| left_on(side, &link.id, &fault)))
                }
                Err(fault) => {
                    let remedy =
                        format!("run the command again, or give that side up with `syncline drop {name} --force`");
                    return Err(Fault::Refused(format!("cannot undo link {name} on its {side}: {fault}\n  {remedy}")));
                }
                Ok(()) => {}
            }
        }
        left.iter().for_each(|left| tracing::warn!("{left}"));
        Ok(left)
    }

    pub(super) async fn undo_side(&self, name: &Label, side: Side, fence: Lifting) -> Result<()> {
        let (deadline, mut backoff) = (Instant::now() + PATIENCE, Backoff::default());
        loop {
            let cluster = self.cluster();
            // A side that was never placed has made nothing.
            let Some(link) = cluster.links.get(name).filter(|link| link.retiring && link.seat(side).epoch > 0) else {
                return Ok(());
            };
            let undo = ToNode::<()>::Undo { link: link.id.clone(), fence };
            let outcome = match cluster.contact(link.seat(side).node) {
                Some(node) => self.member.endpoint().call(&node, &undo).await,
                None => Err(Fault::Restart(format!("it has no {}", role_for(side)))),
            };
            match outcome {
                Err(fault) if fault.passes() && Instant::now() < deadline => backoff.pause().await,
                outcome => return outcome,
            }
        }
    }
}
