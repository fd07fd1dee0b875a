//! A cutover in the cluster's state. No I/O.
//!
//! The link that leads back begins only once the link that it reverses has been undone, so no change can go round.

use syncline_common::control::{Order, Reversal};
use syncline_common::definition::{self, Definitions, Label};
use syncline_common::{Fault, Position, Result};

use super::{Cluster, Link};

impl Cluster {
    /// The link of this name, unless it has been cut over.
    pub fn in_service(&self, name: &Label) -> Result<&Link> {
        self.named(std::slice::from_ref(name))?;
        Some(&self.links[name]).filter(|link| link.cut_over.is_none()).ok_or_else(|| {
            Fault::Refused(format!("link {name} has been cut over: all that is left is `syncline drop {name}`, which lifts its source's fence"))
        })
    }

    pub(super) fn reverse(&mut self, of: Label, name: Label, definition: definition::Link) -> Result<()> {
        self.in_service(&of)?;
        if self.links.contains_key(&name) {
            return Err(Fault::Refused(format!("there is already a link named {name}: drop it first")));
        }
        self.define(Definitions { links: [(name.clone(), definition)].into(), ..Definitions::default() })?;
        self.links.entry(name).and_modify(|link| link.reversal = Some(Reversal { of, from: None }));
        Ok(())
    }

    pub(super) fn cut_over(&mut self, name: &Label, at: Position) -> Result<()> {
        self.named(std::slice::from_ref(name))?;
        self.links
            .entry(name.clone())
            .and_modify(|link| (link.cut_over, link.retiring, link.running) = (Some(at), true, false));
        Ok(())
    }

    pub(super) fn turn_back(&mut self, of: &Label) -> Result<()> {
        let (from, standing_by) =
            (self.links.get(of).and_then(|link| link.cut_over), Some(Reversal { of: of.clone(), from: None }));
        let Some((name, link)) = self.links.iter_mut().find(|(_, link)| link.reversal == standing_by && !link.retiring)
        else {
            return Ok(());
        };
        link.reversal = Some(Reversal { of: of.clone(), from });
        let name = name.clone();
        self.order(&name, Order::Start)
    }
}
