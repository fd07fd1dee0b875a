//! The target's part in a cutover: making it fit for the source's applications.

pub mod rights;

use std::collections::{BTreeMap, BTreeSet};
use syncline_common::pg::lease::Lease;

use syncline_common::change::Name;
use syncline_common::pg::ownership::{self, Owned};
use syncline_common::pg::{Client, Sql, catalog, quote};
use syncline_common::supply::ToAgent;
use syncline_common::supply::cutover::{Readiness, Survey};
use syncline_common::transport::Stream;
use syncline_common::{Position, Result};

use crate::Shared;
use crate::target::stored::Stored;

pub async fn serve(shared: &Shared, stream: &mut Stream) -> Result<()> {
    let mut client = shared.context.server()?.client().await?;
    let mut survey: Survey = shared.ask(ToAgent::Survey).await?;
    stream.outgoing.send(&readiness(&mut client, &survey, shared).await?).await?;
    if survey.sealed.is_none() {
        stream.incoming.receive::<()>().await?;
        survey = shared.ask(ToAgent::Survey).await?;
        prepare_and_finish(&mut client, &survey, &shared.context.lease(), stream).await?;
    }
    stream.incoming.receive::<()>().await?;
    stream.outgoing.send(&refresh(&mut client, &survey.objects).await?).await
}

/// The steps on either side of the fence's closing.
async fn prepare_and_finish(
    client: &mut Client,
    survey: &Survey,
    lease: &Lease,
    Stream { incoming, outgoing }: &mut Stream,
) -> Result<()> {
    // A view is refreshed as its owner, who must be able to read what it is made of.
    let notes = [rights::carry(client, &lease.link, &survey.objects).await?, refresh(client, &survey.objects).await?];
    let mut numbering: Vec<(Name, String)> = client.json(include_str!("sequences.sql"), &[&lease.link]).await?;
    let carried: BTreeSet<&Name> = survey.sequences.iter().collect();
    numbering.retain(|(sequence, _)| !carried.contains(sequence));
    let numbering = quote::join(numbering.into_iter().map(|(_, statement)| statement), " ");
    client.run(&numbering).await?;
    outgoing.send(&notes.concat()).await?;

    incoming.receive::<()>().await?;
    // Once this commit is on disk, so is all that import has done, and the log's end lies past it.
    let link = quote::literal(&lease.link);
    client.run(&format!("SET LOCAL synchronous_commit = on; {numbering} UPDATE syncline.target_links SET epoch = epoch WHERE link = {link}")).await?;
    outgoing.send(&client.json::<Position>("SELECT to_json(pg_current_wal_flush_lsn())::text", &[]).await?).await
}

async fn readiness(client: &mut Client, survey: &Survey, shared: &Shared) -> Result<Readiness> {
    let (stored, own) = (Stored::load(client, &shared.context.lease()).await?, ownership::objects(client).await?);
    let roles = rights::check_roles(client, &survey.objects).await?.iter().map(ToString::to_string).collect();
    let warnings = [survey.warnings.clone(), stored.notes, roles].concat();
    let linked: BTreeSet<&Name> =
        stored.tables.values().map(|table| &table.source.name).chain(&survey.sequences).collect();
    let is_other = |object: &&Owned| matches!(object.relation, Some((_, 'r' | 'S'))) && !linked.contains(&object.name);
    let names: Vec<&Name> = stored.tables.values().map(|table| &table.source.name).collect();
    let partitioned =
        names.iter().zip(catalog::find(client, &names).await?).find(|(_, found)| matches!(found, Some((_, 'p'))));
    let irreversible = match partitioned {
        _ if !shared.context.assignment().definition.rules.is_empty() => Some("its rules shape its tables".into()),
        found => found.map(|(name, _)| format!("table {name} is partitioned only on the target")),
    };
    Ok(Readiness {
        sealed: survey.sealed,
        warnings,
        others: own.iter().filter(is_other).map(|object| object.name.clone()).collect(),
        irreversible,
    })
}

/// Fills the materialized views that are filled on the source. Returns why not, for each that could not be.
async fn refresh(client: &mut Client, source: &[Owned]) -> Result<Vec<String>> {
    let own = ownership::objects(client).await?;
    let populated: BTreeSet<&Name> =
        source.iter().filter(|object| object.populated).map(|object| &object.name).collect();
    let views: BTreeMap<u32, &Name> = own
        .iter()
        .filter_map(|object| Some((object.relation.filter(|(_, kind)| *kind == 'm')?.0, &object.name)))
        .collect();
    let (ordered, mut notes) = (client.json::<Vec<(u32, bool)>>(include_str!("views.sql"), &[]).await?, Vec::new());
    for (id, concurrently) in ordered {
        let Some(name) = views.get(&id).filter(|name| populated.contains(**name)) else { continue };
        let refresh =
            format!("REFRESH MATERIALIZED VIEW {} {}", if concurrently { "CONCURRENTLY" } else { "" }, name.sql());
        match client.run(&format!("SET LOCAL search_path TO DEFAULT; SET LOCAL row_security = on; {refresh}")).await {
            Err(fault) if fault.sqlstate().is_some() => {
                notes.push(format!("materialized view {name} was not refreshed: {fault}"))
            }
            outcome => outcome?,
        }
    }
    Ok(notes)
}
