//! Loading queue files into the queue, and answering a worker from them as a source's agent would.

use std::sync::Arc;

use bytes::Bytes;
use syncline_common::codec::Malformed;
use syncline_common::control::ToCoordinator;
use syncline_common::queue::Queue;
use syncline_common::queue_file::{Copy, Head, Reader, Section};
use syncline_common::supply::{Part, ToAgent};
use syncline_common::transport::{Incoming, Stream};
use syncline_common::{Fault, Position, Result, blocking};

use super::stored::{Copies, Unfinished};
use crate::{Shared, send};

const NO_ROWS: &str =
    "the queue files hold no such copy of a table that is to be copied: export one with --copy, and load it";

fn copies(shared: &Shared) -> Copies {
    Copies(shared.context.folder.clone())
}

/// Removes the copies that import has passed. May be cancelled.
pub async fn work(shared: &Shared) -> Fault {
    shared.extracting.send_replace(true);
    let mut acks = shared.ack.subscribe();
    loop {
        let (copies, durable) = (copies(shared), acks.borrow_and_update().0.durable.position());
        blocking(move || copies.remove_before(durable)).await;
        tokio::time::sleep(crate::POLL_INTERVAL).await;
        let _ = acks.changed().await;
    }
}

/// Waits until a file has brought the copy for a target that stands at a position. May be cancelled.
async fn copy_for(shared: &Shared, queue: &Queue, position: Position) -> Result<Copy> {
    let mut loads = queue.watch();
    loop {
        loads.mark_unchanged();
        let (copies, _turn) = (copies(shared), shared.carrying.lock().await);
        let found = blocking(move || copies.first_from(position)).await?;
        let waiting =
            "waiting for a queue file with a copy: load the next, or else one made by `syncline queue export --copy`";
        shared.note("files", found.is_none().then(|| waiting.into()).into_iter().collect());
        if let Some(copy) = found {
            return Ok(copy);
        }
        drop(_turn);
        let _ = loads.changed().await;
    }
}

pub async fn answer(shared: &Shared, request: ToAgent, stream: &mut Stream) -> Result<()> {
    let (queue, to) = (shared.queue().await, &mut stream.outgoing);
    match request {
        ToAgent::Describe(position) => to.send(&copy_for(shared, &queue, position).await?.snapshot.offer).await,
        ToAgent::Schema(position) => to.send(&copy_for(shared, &queue, position).await?.objects).await,
        ToAgent::Snapshot(position) => to.send(&copy_for(shared, &queue, position).await?.snapshot).await,
        ToAgent::Copy { position, .. } => send_rows(&copies(shared), position, stream).await,
        ToAgent::Follow { after, disk } => {
            let (turn, own) = (shared.carrying.lock().await, queue.clone());
            // The files that follow must then be loaded, or loaded again.
            blocking(move || if own.extent().covers(after) { Ok(()) } else { own.restart_at(after) }).await?;
            drop(turn);
            send::follow(shared, after, &disk, stream).await
        }
        ToAgent::Mark => {
            let loaded =
                queue.watch().wait_for(|extent| extent.span.is_some()).await.ok().and_then(|extent| extent.through());
            to.send(&loaded.unwrap_or_default()).await?;
            std::future::pending().await
        }
        ToAgent::Load(files) => load(shared, &queue, &files, stream).await,
        _ => Err(Fault::Refused("the link's source is at another site: do that there".into())),
    }
}

async fn send_rows(copies: &Copies, position: Position, stream: &mut Stream) -> Result<()> {
    loop {
        let part: Part = stream.incoming.receive().await?;
        let mut file = Reader::open(&copies.rows(position, part.table).ok_or_else(|| Fault::Refused(NO_ROWS.into()))?)?;
        while let Some((section, _)) = file.section()? {
            match section {
                Section::Table(_, columns) if columns == part.columns => {}
                Section::Rows(piece) => stream.outgoing.send_raw(piece).await?,
                _ => {
                    return Err(Fault::Refused(
                        "a table's generated columns differ from its source's: drop it here, to have it created".into(),
                    ));
                }
            }
        }
        stream.outgoing.send_raw(Bytes::new()).await?;
    }
}

/// Which of the files are new. All must be of one origin, and follow on from `loaded` and from each other.
fn admit(
    files: &[(String, Head)],
    link: &str,
    origin: Option<&String>,
    mut loaded: Option<Position>,
) -> Result<Vec<bool>> {
    let origin = origin.or(files.first().map(|(_, head)| &head.origin));
    let one = |(name, head): &(String, Head)| {
        let ((after, through), before) = (head.span, head.usual_name(head.number.saturating_sub(1)));
        let cause = match loaded {
            _ if *head.link != *link || Some(&head.origin) != origin => {
                format!(
                    "belongs to another link, {}; if that is this one initialized again, initialize it here too",
                    head.origin
                )
            }
            None if !head.starts => format!("holds no first copy, so {} is missing", head.usual_name(1)),
            Some(loaded) if after > loaded => {
                format!(
                    "starts at {after}, and only what comes before {loaded} is loaded, so {before} is missing: load that first, or export again with --after {loaded}"
                )
            }
            _ => {
                let is_new = loaded < Some(through);
                loaded = loaded.max(Some(through));
                return Ok(is_new);
            }
        };
        Err(Fault::Refused(format!("{name} {cause}\n  nothing was loaded")))
    };
    files.iter().map(one).collect()
}

async fn load(shared: &Shared, queue: &Arc<Queue>, files: &[(String, Head)], stream: &mut Stream) -> Result<()> {
    let (link, _turn) = (shared.context.assignment(), shared.carrying.lock().await);
    let own = queue.clone();
    let loaded = blocking(move || own.drop_unfinished()).await?;
    if loaded.is_none() && link.established {
        return Err(Fault::Refused(
            "the link's worker has yet to say where it stands: see `syncline status`, and try again".into(),
        ));
    }
    let new = admit(files, &link.name, link.origin.as_ref(), loaded)?;
    if let Some((_, head)) = files.first().filter(|_| link.origin.is_none()) {
        let adopt = ToCoordinator::Adopt { link: link.id.clone(), origin: head.origin.clone() };
        shared.context.member.leader.call::<()>(&adopt).await?;
    }
    stream.outgoing.send(&new).await?;
    for ((_, head), _) in files.iter().zip(new).filter(|(_, is_new)| *is_new) {
        store(shared, queue, head, &mut stream.incoming).await?;
        let own = queue.clone();
        blocking(move || own.sync()).await?;
        stream.outgoing.send(&()).await?;
    }
    Ok(())
}

/// A file's copy is stored before its first frame, so the queue never shows a file as loaded that lacks its copy.
async fn store(shared: &Shared, queue: &Arc<Queue>, head: &Head, incoming: &mut Incoming) -> Result<()> {
    let (mut copy, mut inside, loaded) = (None::<Unfinished>, false, queue.extent().through());
    loop {
        let bytes = incoming.receive_raw().await?;
        let section = (!bytes.is_empty()).then(|| Section::parse(&bytes)).transpose()?;
        if let Some(copy) = copy.take_if(|_| matches!(section, None | Some(Section::Frame(_)))) {
            let (copies, own, head) = (copies(shared), queue.clone(), head.clone());
            let finish = move || {
                let position = copy.position;
                copy.finish()?;
                copies.remove_before(if head.starts { position } else { Position::default() });
                if loaded.is_none() { own.restart_at(head.span.0) } else { Ok(()) }
            };
            blocking(finish).await?;
        }
        let name = match section {
            None => return Ok(()),
            Some(Section::Head(_)) => continue,
            Some(Section::Frame(frame)) => {
                // A piece does not tell where its transaction ends. Import passes over what it has already had.
                if std::mem::replace(&mut inside, frame.header.unfinished)
                    || inside
                    || Some(frame.header.through) > loaded
                {
                    queue.room().await;
                    queue.append(&frame)?;
                }
                continue;
            }
            Some(Section::Copy(described)) => {
                copy = Some(copies(shared).begin(described.snapshot.position)?);
                Some("copy".into())
            }
            Some(Section::Table(table, _)) => Some(table.to_string()),
            Some(Section::Rows(_) | Section::End(_)) => None,
        };
        let mut unfinished = copy.take().ok_or(Malformed("a queue file has rows outside a copy"))?;
        copy = Some(blocking(move || unfinished.add(name.as_deref(), &bytes).map(|()| unfinished)).await?);
    }
}
