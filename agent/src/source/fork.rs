//! Whether a worker's position lies in the history of a source that has been promoted.
//!
//! A promoted standby soon writes past positions that the link read from the old primary, so positions alone cannot
//! tell. The link's row holds the timeline that its worker is known to be on. It is moved on only once a worker has
//! been seen at or before the fork, and until then no worker is sent anything.

use syncline_common::host::Context;
use syncline_common::pg::{Sql, quote};
use syncline_common::{Fault, Position, Result};

pub const TIMELINE: &str = "('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8";

#[derive(Clone, Copy, Debug)]
pub struct Fork {
    timeline: u32,
    /// The end of what the source shares with the worker's timeline.
    at: Position,
}

/// `session` must hold the lease of a link that the source knows.
pub async fn find(session: &mut impl Sql, context: &Context) -> Result<Option<Fork>> {
    let sql = format!("SELECT json_build_array(timeline, {TIMELINE})::text FROM syncline.source_links WHERE link = $1");
    let Some((known, timeline)) = session.json::<Option<(u32, u32)>>(&sql, &[&context.assignment().id]).await? else {
        return Ok(None);
    };
    if known == timeline {
        return Ok(None);
    }
    let history =
        context.server()?.replication().await?.row(&format!("TIMELINE_HISTORY {timeline}")).await?.pop().flatten();
    Ok(Some(Fork { timeline, at: end_of(known, &history.unwrap_or_default()).unwrap_or_default() }))
}

/// Each line of a history has a timeline, the position at which it was left, and why.
fn end_of(timeline: u32, history: &str) -> Option<Position> {
    history.lines().find_map(|line| line.strip_prefix(&format!("{timeline}\t"))?.split('\t').next()?.parse().ok())
}

impl Fork {
    /// Takes a worker that has read up to a position over to the new timeline.
    pub async fn cross(self, session: &mut impl Sql, link: &str, read: Position) -> Result<()> {
        if read > self.at {
            return Err(Fault::Rewound { read });
        }
        let (timeline, link) = (self.timeline, quote::literal(link));
        session.run(&format!("SET LOCAL synchronous_commit = local; UPDATE syncline.source_links SET timeline = {timeline} WHERE link = {link}")).await
    }
}
