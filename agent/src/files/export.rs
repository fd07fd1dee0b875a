//! Writing queue files. A file counts as exported only once it is stored, so an interrupted export is just run again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use syncline_common::control::ToCoordinator;
use syncline_common::definition::CopyRule;
use syncline_common::mapped::TableId;
use syncline_common::packing::Packing;
use syncline_common::pg::catalog::Table;
use syncline_common::pg::lease::Lease;
use syncline_common::pg::{Client, Sql, quote, to_json};
use syncline_common::position::Durable;
use syncline_common::queue::Queue;
use syncline_common::queue_file::{Copy, Head, Section, Tally};
use syncline_common::supply::{Ack, Part};
use syncline_common::transport::{Outgoing, Stream};
use syncline_common::{Fault, Position, Result, Side};

use crate::source::copier::Copier;
use crate::source::snapshot;
use crate::source::{check, dump};
use crate::{Shared, send};

#[derive(Serialize, Deserialize)]
struct Exported {
    number: u64,
    position: Position,
    /// The tables that some file has held a copy of, each with its edition at the last export.
    tables: BTreeMap<TableId, u64>,
}

/// Reads how far the files have come, and lets the slot and the queue move on to there.
async fn recall(shared: &Shared, client: &mut Client, queue: &Queue) -> Result<Option<Exported>> {
    let link = shared.context.assignment().id.clone();
    let mut exported: Option<Exported> = None;
    if Lease::links(client, Side::Source).await?.contains(&link) {
        exported = client.json("SELECT exported::text FROM syncline.source_links WHERE link = $1", &[&link]).await?;
    }
    let mut note = "nothing is exported yet: run `syncline queue export`".into();
    if let Some(Exported { number, position, .. }) = exported {
        let durable = Durable::after_sync(position);
        queue.release(durable);
        shared.ack.send_replace((Ack { synced: durable, applied: position, durable, seeking: false }, false));
        note = format!("queue file {number} was the last to be exported, up to {position}");
    }
    shared.note("files", vec![note]);
    Ok(exported)
}

pub async fn resume(shared: &Shared, client: &mut Client, queue: &Queue) -> Result<()> {
    recall(shared, client, queue).await.map(drop)
}

struct Writer<'a>(&'a mut Outgoing, Tally);

impl Writer<'_> {
    async fn put(&mut self, section: Section) -> Result<()> {
        let bytes = section.encode();
        self.1.add(&bytes);
        self.0.send_raw(bytes).await
    }
}

/// The file starts at `after`, or else where the last one ended. With `again`, it holds a copy of every table.
pub async fn run(shared: &Shared, after: Option<Position>, again: bool, stream: &mut Stream) -> Result<()> {
    let (context, link, _turn) = (&shared.context, shared.context.assignment(), shared.carrying.lock().await);
    let (watcher, queue) = (shared.watcher().await, shared.queue.get().expect("a session needs the queue"));
    let mut client = watcher.client();
    let last = recall(shared, &mut client, queue).await?;
    if last.is_some() {
        shared.queue().await;
        watcher.mark(shared).await?;
    }
    let offer = check::check(&mut client, &link.definition, &link.id, false).await?.into_offer()?;
    let starts = again || last.is_none();
    let is_new = |table: &Table| {
        starts
            || last
                .as_ref()
                .and_then(|last| last.tables.get(&table.linked_id()))
                .is_none_or(|edition| table.design.refilled > after.map_or(*edition, |after| after.0.min(*edition)))
    };
    let mut copy = None;
    if starts || offer.tables.iter().any(is_new) {
        let objects = dump::schema(&mut client, context).await?;
        let (snapshot, holder) = snapshot::take(shared).await?;
        let same = |(one, other): (&Table, &Table)| {
            one.linked_id() == other.linked_id()
                && one.has_columns_of(other)
                && one.design.refilled == other.design.refilled
        };
        if snapshot.offer.tables.len() != offer.tables.len()
            || !snapshot.offer.tables.iter().zip(&offer.tables).all(same)
        {
            return Err(Fault::Restart("the source's tables changed before the snapshot".into()));
        }
        copy = Some((Copy { objects, snapshot }, holder));
    }
    let (_extracting, _seeking) = (shared.queue().await, queue.seek());
    let mark = watcher.mark(shared).await?;
    let through = queue
        .watch()
        .wait_for(|extent| extent.through() > Some(mark))
        .await
        .ok()
        .and_then(|extent| extent.through())
        .unwrap_or(mark);
    let start = copy.as_ref().map(|(copy, _)| copy.snapshot.position);
    let after = after.or(last.as_ref().map(|last| last.position)).or(start).unwrap_or_default().min(through);
    let mut frames = send::read_after(shared, queue, after).await.map_err(|fault| match fault {
        Fault::Gap { oldest, .. } => Fault::Refused(format!(
            "the queue holds only the changes after {oldest}: initialize the link at both sites"
        )),
        fault => fault,
    })?;

    let number = last.as_ref().map_or(1, |last| last.number + 1);
    let mut file = Writer(&mut stream.outgoing, Tally::default());
    file.put(Section::Head(Head {
        link: link.name.clone(),
        origin: link.id.clone(),
        number,
        span: (after, through),
        starts,
    }))
    .await?;
    if let Some((copy, _holder)) = copy {
        file.put(Section::Copy(copy.clone().into())).await?;
        let mut copier = Copier::new(context, &copy.snapshot.name, copy.snapshot.position).await?;
        let wants_rows = last.is_some() || link.definition.copy != CopyRule::None;
        for table in offer.tables.iter().filter(|table| is_new(table) && wants_rows) {
            let columns: Vec<String> =
                table.columns.iter().filter(|column| !column.generated()).map(|column| column.name.clone()).collect();
            file.put(Section::Table(table.linked_id(), columns.clone())).await?;
            copier.start(Part { table: table.linked_id(), columns, binary: false, blocks: None }).await?;
            while let Some(piece) = copier.piece(Packing::Quick).await? {
                file.put(Section::Rows(piece)).await?;
            }
        }
    }
    let mut reached = after;
    while reached < through {
        let frame = frames.next().await?;
        reached = frame.header.through;
        file.put(Section::Frame(frame)).await?;
    }
    file.put(Section::End(file.1.checksum())).await?;

    stream.incoming.receive::<()>().await?;
    if !link.established {
        context.member.leader.call::<()>(&ToCoordinator::Established { link: link.id.clone() }).await?;
    }
    let exported = to_json(&Exported {
        number,
        position: through,
        tables: offer.tables.iter().map(|table| (table.linked_id(), table.design.edition)).collect(),
    });
    let record = format!(
        "UPDATE syncline.source_links SET exported = {} WHERE link = {}",
        quote::literal(&exported),
        quote::literal(&link.id)
    );
    client.run(&format!("SET LOCAL synchronous_commit = local; {record}")).await?;
    resume(shared, &mut client, queue).await?;
    stream.outgoing.send(&()).await
}
