//! Checking both sides of a link from this process, before anything is stored.

use syncline_common::definition::Link;
use syncline_common::fault::Unmet;
use syncline_common::pg::lease::Lease;
use syncline_common::pg::{Client, Sql};
use syncline_common::{Fault, Result, Side};

const IS_HERE: &str = "SELECT format('current_database() = %L AND (pg_control_system()).system_identifier = %s',
                       current_database(), system_identifier) FROM pg_control_system()";

#[derive(Default)]
pub struct Findings {
    /// Sides that could not be checked at all.
    pub faults: Vec<Fault>,
    pub unmet: Vec<Unmet>,
    pub notes: Vec<String>,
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

/// Which link of the databases' own records this one is.
pub enum Known<'a> {
    As(&'a str),
    /// Whichever one both sides know, if any.
    ByBothSides,
}

async fn connect(link: &Link, side: Side) -> Result<Client> {
    link.server(side)?.client().await
}

pub async fn check(link: &Link, known: Known<'_>) -> Findings {
    let mut findings = Findings::default();
    let (source, target) = tokio::join!(connect(link, Side::Source), connect(link, Side::Target));
    let [source, target] = [source, target].map(|side| side.map_err(|fault| findings.faults.push(fault)).ok());
    if let Err(fault) = check_sides(link, known, source, target, &mut findings).await {
        findings.faults.push(fault);
    }
    findings
}

async fn check_sides(
    link: &Link,
    known: Known<'_>,
    mut source: Option<Client>,
    mut target: Option<Client>,
    findings: &mut Findings,
) -> Result<()> {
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
        let found = syncline_agent::check(source, link, &id).await?;
        findings.tables = found.offer.tables.len();
        findings.unmet.extend(found.unmet);
        findings.notes.extend(found.notes);
        offer = Some(found.offer);
    }
    if let Some(target) = &mut target {
        let found = syncline_worker::check(target, offer.as_ref(), link.copy, &id).await?;
        findings.unmet.extend(found.unmet);
        findings.notes.extend(found.notes);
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

/// Refuses a changed connection string that leads to another database than the link's own.
pub async fn confirm_same(link: &Link, before: &Link, id: &str) -> Result<()> {
    for side in [Side::Source, Side::Target].into_iter().filter(|side| link.database(*side) != before.database(*side)) {
        if !Lease::links(&mut connect(link, side).await?, side).await?.iter().any(|known| known == id) {
            return Err(Fault::OtherDatabase(side));
        }
    }
    Ok(())
}
