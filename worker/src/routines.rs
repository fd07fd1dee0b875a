//! A link's routines: each is begun when it is first needed, and ends with this.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use syncline_common::conflict::ChangeId;
use syncline_common::definition::Label;
use syncline_common::host::Context;
use syncline_common::{Result, lock};
use syncline_routine::{Launch, Process};
use tokio::sync::OwnedMappedMutexGuard;

const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Routine {
    pub process: Process,
    /// The last change that it was given, unless it has since been given that transaction's commit.
    pub open: Option<ChangeId>,
}

type Slot = Arc<tokio::sync::Mutex<Option<Routine>>>;

pub struct Routines {
    launch: Launch,
    all: Mutex<BTreeMap<Label, Slot>>,
}

impl Routines {
    /// Those for another `purpose` may run at the same time.
    pub fn new(context: &Context, purpose: &str) -> Arc<Self> {
        let assignment = context.assignment();
        let (folder, link, turn) = (context.routines.clone(), assignment.name.clone(), context.folder.join(purpose));
        let timeout = assignment.definition.import.routine_timeout.unwrap_or(USUAL_TIMEOUT);
        Arc::new(Self { launch: Launch { folder, link, timeout, turn }, all: Mutex::default() })
    }

    pub async fn get(&self, name: &Label) -> Result<OwnedMappedMutexGuard<Option<Routine>, Routine>> {
        let slot = lock(&self.all).entry(name.clone()).or_default().clone();
        let mut slot = slot.lock_owned().await;
        if slot.is_none() {
            *slot = Some(Routine { process: Process::begin(name, &self.launch).await?, open: None });
        }
        Ok(tokio::sync::OwnedMutexGuard::map(slot, |slot| slot.as_mut().expect("it has been begun")))
    }

    pub async fn end(&self) -> Result<()> {
        let all = std::mem::take(&mut *lock(&self.all));
        for slot in all.into_values() {
            if let Some(routine) = slot.lock().await.take() {
                routine.process.end().await?;
            }
        }
        Ok(())
    }
}
