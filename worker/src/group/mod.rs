//! A synchronous group, as its workers see it. Each member receives and copies by itself. All import is done by its
//! site, at the word of the group's manager.

mod member;
pub mod prepared;
mod site;
mod survey;

use std::sync::Arc;

use syncline_common::Result;
use syncline_common::pg::quote;
use syncline_common::task::on_own_thread;
use syncline_common::transport::Stream;
use tokio::sync::mpsc;

pub use self::member::{Member, attend};
use crate::Shared;

/// The site's session lasts exactly as long as this does. May be cancelled.
pub async fn converse(members: Vec<Arc<Shared>>, Stream { incoming, outgoing }: &mut Stream) -> Result<!> {
    let ((asks, asked), (answers, mut answered)) = (mpsc::channel(1), mpsc::channel(1));
    let hear = async {
        loop {
            let _ = asks.send(incoming.receive().await?).await;
        }
    };
    let tell = async {
        while let Some(answer) = answered.recv().await {
            outgoing.send(&answer).await?;
        }
        Ok(())
    };
    // The last answer goes out before the fault that follows it.
    let work = async { tokio::join!(on_own_thread("site", move || site::run(members, asked, answers)), tell) };
    tokio::select! {
        outcome = hear => outcome,
        (outcome, told) = work => told.and(outcome),
    }
}

/// A statement that takes back a link's sync point, for when it runs alone.
pub fn leaving(link: &str) -> String {
    format!(
        "UPDATE syncline.target_links SET (sync_group, sync_point, synced_at) = (NULL, NULL, NULL)
         WHERE link = {} AND sync_group IS NOT NULL;",
        quote::literal(link)
    )
}
