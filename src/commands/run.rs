use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use syncline_common::definition::{Database, Definitions, Label, Link};
use syncline_common::{Fault, Result};
use syncline_coordinator::Coordinator;

use crate::local::LocalCluster;
use crate::logging::BARS;
use crate::preflight::{self, Known};

/// The links, as `run` and `check` take them.
#[derive(clap::Args)]
pub struct Options {
    /// The database to read, as a URL or as key=value pairs
    #[arg(long, value_name = "URL", requires = "target", required_unless_present = "file")]
    source: Option<String>,
    /// The database to write
    #[arg(long, value_name = "URL", requires = "source")]
    target: Option<String>,
    /// A definition file, in place of --source and --target
    #[arg(long, short, conflicts_with_all = ["source", "target"])]
    file: Option<PathBuf>,
    /// The folder that routines run from [default: that of the definition file]
    #[arg(long, value_name = "DIR", env = "SYNCLINE_ROUTINES")]
    routines: Option<PathBuf>,
}

#[derive(Default)]
pub struct Files {
    pub definitions: Option<PathBuf>,
    pub routines: Option<PathBuf>,
}

/// The one link of the flag form.
pub fn main_link(source: String, target: String) -> Result<Definitions> {
    // These are not parsed as arguments, since an error there would print them, password and all.
    let database =
        |flag: &str, text: String| Database::try_from(text).map_err(|cause| Fault::Usage(format!("--{flag}: {cause}")));
    let link = Link::between(database("source", source)?, database("target", target)?);
    Ok(Definitions { links: [("main".parse().expect("it is a name"), link)].into(), ..Definitions::default() })
}

impl Options {
    pub fn files(&self) -> Files {
        let beside = self.file.as_ref().map(|file| file.with_file_name("."));
        Files { definitions: self.file.clone(), routines: self.routines.clone().or(beside) }
    }

    pub fn definitions(self) -> Result<Definitions> {
        match self.file {
            Some(file) => Definitions::read(&file),
            None => main_link(self.source.unwrap_or_default(), self.target.unwrap_or_default()),
        }
    }
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    let (files, definitions, told_to_stop) = (options.files(), options.definitions()?, super::told_to_stop());
    let mut cluster = LocalCluster::open(folder).await?;
    let outcome = tokio::select! {
        outcome = serve(&mut cluster, definitions, files, std::io::stderr().is_terminal()) => outcome,
        () = told_to_stop => Ok(()),
    };
    cluster.close().await;
    outcome
}

/// Serves until every link has been dropped or refused. May be cancelled.
pub async fn serve(
    cluster: &mut LocalCluster,
    mut definitions: Definitions,
    files: Files,
    show_progress: bool,
) -> Result<()> {
    if let Some((name, _)) =
        cluster.stored.iter().find(|(name, link)| link.reverses.is_none() && !definitions.links.contains_key(name))
    {
        let remedy = format!("define it again, run `syncline drop {name}`, or give another --data-dir");
        return Err(Fault::Refused(format!(
            "this data folder also holds link {name}, whose slot keeps the source's log: {remedy}"
        )));
    }
    // This process is the only node that there is.
    definitions.links.values_mut().for_each(|link| (link.agents, link.workers) = Default::default());
    // A link that was cut over and then dropped is not set up anew, for as long as its way back is there.
    let (given, ended) = (definitions.clone(), cluster.stored.values().filter_map(|link| link.reverses.as_ref()));
    ended.filter(|name| !cluster.stored.contains_key(name)).for_each(|name| drop(definitions.links.remove(name)));
    for (name, link) in &definitions.links {
        let stored = cluster.stored.get(name);
        let check = async || {
            let findings = preflight::check(
                &definitions,
                name,
                Known::As(stored.map_or("", |stored| &stored.id)),
                files.routines.as_deref(),
            )
            .await;
            preflight::refuse_rules(findings.unmet.clone(), files.definitions.as_deref(), name).map(|()| findings)
        };
        let notes = match stored.filter(|stored| stored.established) {
            Some(stored) => {
                preflight::confirm_same(link, &stored.definition, &stored.id)
                    .await
                    .map_err(|fault| fault.in_link(name))?;
                if link.rules != stored.definition.rules {
                    check().await?;
                }
                Ok(Vec::new())
            }
            None if stored.is_some_and(|stored| stored.initialized) => Ok(Vec::new()),
            None => check().await?.into_result(),
        };
        notes.map_err(|fault| fault.in_link(name))?.iter().for_each(|note| tracing::info!(link = %name, "{note}"));
    }
    let fresh = |name: &Label| cluster.stored.get(name).is_none_or(|stored| !stored.established);
    if definitions.links.keys().any(fresh)
        && let Some((member, unmet)) = preflight::check_groups(&definitions).await.into_iter().next()
    {
        return Err(Fault::Unmet(vec![unmet]).in_link(&member));
    }
    let (coordinator, mut working) = (cluster.coordinator.clone(), given.links.keys().cloned().collect::<Vec<_>>());
    coordinator.define(definitions).await?;
    let mut refused = cluster.serve(given, files.routines).await?;
    let all_refused = async {
        loop {
            let Some((name, fault)) = refused.recv().await else { return std::future::pending().await };
            working.retain(|other| *other != name);
            if working.is_empty() {
                return fault.in_link(&name);
            }
            tracing::error!(link = %name, %fault, remedy = fault.remedy(&name), "the link has stopped");
        }
    };
    let fault = tokio::select! {
        fault = cluster.failure() => fault,
        fault = all_refused => fault,
        never = draw_progress(&coordinator), if show_progress => never,
        () = coordinator.emptied() => {
            tracing::info!("no link is left");
            return farewell(Ok(())).await;
        }
    };
    farewell(Err(fault)).await
}

/// Lets the commands that are waiting hear the outcome.
async fn farewell(outcome: Result<()>) -> Result<()> {
    tokio::time::sleep(Duration::from_millis(500)).await;
    outcome
}

async fn draw_progress(coordinator: &Coordinator) -> Fault {
    let style =
        ProgressStyle::with_template("{prefix} [{bar:20}] {percent:>3}% {wide_msg}").expect("the template is valid");
    let mut bars: BTreeMap<Label, ProgressBar> = BTreeMap::new();
    loop {
        for link in coordinator.status().await.links {
            let Some(copy) = link.copy.filter(|_| link.error.is_none()) else {
                bars.remove(&link.name).inspect(|bar| bar.finish_and_clear());
                continue;
            };
            let new = || {
                BARS.add(
                    ProgressBar::new(1)
                        .with_style(style.clone().progress_chars("=> "))
                        .with_prefix(link.name.to_string()),
                )
            };
            let bar = bars.entry(link.name.clone()).or_insert_with(new);
            bar.set_length(copy.bytes.max(1));
            bar.set_position(copy.bytes_done);
            bar.set_message(crate::print::copy(&copy));
        }
        tokio::time::sleep(Duration::from_millis(if bars.is_empty() { 500 } else { 100 })).await;
    }
}
