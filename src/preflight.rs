//! Checking both sides of a link from this process, before anything is stored.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::path::Path;

use syncline_common::definition::CopyRule;
use syncline_common::definition::{Definitions, Label, Link};
use syncline_common::fault::Unmet;
use syncline_common::pg::lease::Lease;
use syncline_common::pg::ownership;
use syncline_common::pg::{Client, Sql, quote};
use syncline_common::{Fault, Result, Side};

const IS_HERE: &str = "SELECT format('current_database() = %L AND (pg_control_system()).system_identifier = %s',
                       current_database(), system_identifier) FROM pg_control_system()";

#[derive(Default)]
pub struct Findings {
    /// Sides that could not be checked at all.
    pub faults: Vec<Fault>,
    pub unmet: Vec<Unmet>,
    pub notes: Vec<String>,
    /// What only a cutover needs.
    pub wishes: Vec<Unmet>,
    pub tables: usize,
    /// For each side that could be reached, a condition that holds in its database and in no other.
    pub is_here: [Option<String>; 2],
}

impl Findings {
    pub fn into_result(mut self) -> Result<Vec<String>> {
        match (self.faults.is_empty(), self.unmet.is_empty()) {
            (false, _) => Err(self.faults.remove(0)),
            (true, false) => Err(Fault::Unmet(self.unmet)),
            (true, true) => Ok(self.notes),
        }
    }
}

/// Has each problem with a rule say where in the file that is.
pub fn locate(unmet: &mut [Unmet], file: Option<&Path>, link: &str) {
    for unmet in unmet {
        if let Some((place, file)) = unmet.place.as_ref().zip(file) {
            unmet.problem = format!("{}: {}", place.locate(file, link), unmet.problem);
        }
    }
}

/// Refuses a link whose rules do not fit its databases, as a wrong definition.
pub fn refuse_rules(mut unmet: Vec<Unmet>, file: Option<&Path>, link: &str) -> Result<()> {
    unmet.retain(|unmet| unmet.place.is_some());
    locate(&mut unmet, file, link);
    if unmet.is_empty() {
        Ok(())
    } else {
        Err(Fault::Usage(format!("link {link} does not fit its tables:\n  {}", quote::join(unmet, "\n  "))))
    }
}

/// Which link of the databases' own records this one is.
pub enum Known<'a> {
    As(&'a str),
    /// Whichever one both sides know, if any.
    ByBothSides,
}

async fn connect(link: &Link, side: Side) -> Result<Client> {
    link.server(side)?.client().await
}

pub async fn check(definitions: &Definitions, name: &Label, known: Known<'_>, routines: Option<&Path>) -> Findings {
    let (link, mut findings) = (&definitions.links[name], Findings::default());
    let grouped = definitions.groups.values().any(|group| group.links.contains(name));
    let reach =
        async |side| if link.database(side).is_files() { Ok(None) } else { connect(link, side).await.map(Some) };
    let (source, target) = tokio::join!(reach(Side::Source), reach(Side::Target));
    let [source, target] =
        [source, target].map(|side| side.map_err(|fault| findings.faults.push(fault)).ok().flatten());
    if let Err(fault) = check_sides(link, grouped, routines, known, source, target, &mut findings).await {
        findings.faults.push(fault);
    }
    findings
}

async fn check_sides(
    link: &Link,
    grouped: bool,
    routines: Option<&Path>,
    known: Known<'_>,
    mut source: Option<Client>,
    mut target: Option<Client>,
    findings: &mut Findings,
) -> Result<()> {
    let wishes = matches!(known, Known::ByBothSides) && link.copy != CopyRule::None;
    let id = match (known, &mut source, &mut target) {
        (Known::As(id), ..) => id.into(),
        (Known::ByBothSides, Some(source), Some(target)) => {
            let (there, here) =
                tokio::try_join!(Lease::links(source, Side::Source), Lease::links(target, Side::Target))?;
            let shared = there.into_iter().find(|id| here.contains(id));
            findings.notes.extend(shared.iter().map(|id| format!("the two databases are already linked, as {id}")));
            shared.unwrap_or_default()
        }
        _ => String::new(),
    };
    for (is_here, client) in findings.is_here.iter_mut().zip([&mut source, &mut target]) {
        if let Some(client) = client {
            *is_here = client.value(IS_HERE, &[]).await?;
        }
    }
    let mut offer = None;
    if let Some(source) = &mut source {
        let found = syncline_agent::check(source, link, &id, grouped).await?;
        findings.tables = found.offer.tables.len();
        findings.unmet.extend(found.unmet);
        findings.notes.extend(found.notes);
        offer = Some(found.offer);
    }
    if let Some(target) = &mut target {
        let found = syncline_worker::check(target, offer.as_ref(), link.copy, &id, routines).await?;
        findings.unmet.extend(found.unmet);
        findings.notes.extend(found.notes);
        if let Some((source, offer)) = source.as_mut().zip(offer.as_ref()).filter(|_| wishes) {
            let (linked, mut objects) =
                (offer.tables.iter().map(|table| table.id).collect::<BTreeSet<_>>(), ownership::objects(source).await?);
            objects.retain(|object| object.relation.is_some_and(|(id, _)| linked.contains(&id)));
            findings.wishes = syncline_worker::check_roles(target, &objects).await?;
        }
        if let Some(offer) = offer.filter(|_| found.missing)
            && let Err(fault) = syncline_agent::programs_for(offer.major).await
        {
            let problem = format!("tables are missing, and creating them takes pg_dump {} or later", offer.major);
            findings.unmet.push(Unmet::with_advice(
                Side::Target,
                problem,
                format!("To mend this, {}.", fault.remedy("").unwrap_or_default()),
            ));
        }
    }
    Ok(())
}

/// What a group needs beyond its members' own prerequisites, each under a member whose target it is about.
/// A target that cannot be reached is left to the check of its link.
pub async fn check_groups(definitions: &Definitions) -> Vec<(Label, Unmet)> {
    const WHERE: &str = "SELECT json_build_array(concat_ws(' ', system_identifier, pg_postmaster_start_time()), current_database())::text FROM pg_control_system()";
    let (mut servers, mut unmet) = (BTreeMap::<String, (&Label, Client, usize)>::new(), Vec::new());
    for group in definitions.groups.values() {
        let mut sites = BTreeMap::<(String, String), (Client, Vec<&Label>)>::new();
        for member in &group.links {
            if let Ok(mut client) = connect(&definitions.links[member], Side::Target).await
                && let Ok(place) = client.json(WHERE, &[]).await
            {
                sites.entry(place).or_insert((client, Vec::new())).1.push(member);
            }
        }
        let two_phase = sites.len() > 1;
        for ((server, _), (client, members)) in sites {
            let lists =
                || members.iter().map(|member| &definitions.links[*member].workers).filter(|list| !list.is_empty());
            if lists().next().is_some() && !lists().flatten().any(|worker| lists().all(|list| list.contains(worker))) {
                let problem = format!(
                    "links {} share this database in one group, but no worker may serve them all",
                    quote::join(&members, " and ")
                );
                unmet.push((
                    members[0].clone(),
                    Unmet::with_advice(Side::Target, problem, "Give their `workers` a name in common."),
                ));
            }
            if two_phase {
                servers.entry(server).or_insert((members[0], client, 0)).2 += 1;
            }
        }
    }
    for (member, mut client, sites) in servers.into_values() {
        let found = syncline_worker::check_two_phase(&mut client, sites).await;
        unmet.extend(found.ok().flatten().map(|lack| (member.clone(), lack)));
    }
    unmet
}

/// Refuses a changed connection string that leads to another database than the link's own.
pub async fn confirm_same(link: &Link, before: &Link, id: &str) -> Result<()> {
    for side in [Side::Source, Side::Target].into_iter().filter(|side| link.database(*side) != before.database(*side)) {
        if !Lease::links(&mut connect(link, side).await?, side).await?.iter().any(|known| known == id) {
            return Err(Fault::OtherDatabase(side));
        }
    }
    Ok(())
}
