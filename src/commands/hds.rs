//! Datareplicator's commands, as translations into Syncline's own requests.

use std::path::Path;
use std::time::Duration;

use syncline_common::control::{Command as Request, GroupCommand, Manner, When};
use syncline_common::definition::Label;
use syncline_common::definition::import::{Code, Method};
use syncline_common::report::{Counts, LinkStatus, Status};
use syncline_common::{Fault, Result};

use super::one_of;
use super::queue::files;
use crate::control::{Consent, Control};
use crate::print;

#[derive(Clone, Copy)]
pub enum Mode {
    Import(Method),
    Pause { at_event: bool },
    Start,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Datareplicator's `start`
    Hdsstart {
        /// Initial start: copy again
        #[arg(short)]
        initial: bool,
        /// With -i, initialize only this link
        #[arg(short = 'D', value_name = "LINK", requires = "initial", value_delimiter = ',')]
        links: Vec<Label>,
        /// With -i, discard changes that are not imported
        #[arg(short, requires = "initial")]
        force: bool,
        /// Have a synchronous group's members run alone, from its next start until it is initialized
        #[arg(short = 'c', value_name = "GROUP", conflicts_with = "initial")]
        disable: Option<Label>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Datareplicator's `stop`
    Hdsstop {
        #[arg(short = 't', value_parser = one_of([("event", When::Event), ("immediate", When::Immediate), ("force", When::Force)]))]
        when: Option<When>,
        /// Give reception this long to end, then drain the queue
        #[arg(short = 'q', value_name = "SECONDS", conflicts_with = "when")]
        seconds: Option<u32>,
    },
    /// Datareplicator's `pause` and `resume`
    Hdsrfctl {
        #[arg(short = 'd')]
        link: Option<Label>,
        /// A synchronous group, which takes `-m start` and `-m immediate`
        #[arg(short, conflicts_with = "link")]
        group: Option<Label>,
        #[arg(short, value_parser = one_of([ ("start", Mode::Start), ("trn", Mode::Import(Method::Transaction)),
            ("tbl", Mode::Import(Method::Table)),
            ("spd", Mode::Pause { at_event: true }),
            ("immediate", Mode::Pause { at_event: false }),
        ]))]
        mode: Mode,
    },
    /// Datareplicator's `status`
    Hdsstate {
        #[arg(short = 'd')]
        link: Option<Label>,
    },
    /// Datareplicator's `queue load`
    Hdssamqin(files::Load),
    /// Datareplicator's `event`
    Hdeevent {
        #[arg(short = 'd')]
        link: Option<Label>,
        /// A number from 1 to 255
        #[arg(short = 'n', value_name = "CODE", required_unless_present = "code")]
        number: Option<Code>,
        /// The same, without -n
        #[arg(conflicts_with = "number")]
        code: Option<Code>,
    },
}

pub async fn run(command: Command, folder: &Path) -> Result<()> {
    let mut control = Control::new(folder);
    let request = match command {
        Command::Hdsstart { disable: Some(group), .. } => Request::Group { group, command: GroupCommand::Disable },
        Command::Hdsstart { initial, links, force, consent, disable: None } => {
            super::start::request(links, initial, force, &consent)?
        }
        Command::Hdsstop { when, seconds } => {
            let reception = seconds.map(|seconds| Duration::from_secs(seconds.into()));
            Request::Stop {
                links: Vec::new(),
                manner: Manner { when: when.unwrap_or(When::Drained), reception, syncs: false },
            }
        }
        Command::Hdsrfctl { group: Some(group), mode, .. } => {
            let command = match mode {
                Mode::Start => GroupCommand::Start,
                Mode::Pause { at_event: false } => GroupCommand::Stop(Manner::of(When::Immediate)),
                _ => {
                    return Err(Fault::Usage(
                        "a group takes `-m start` and `-m immediate`: its members' method never changes".into(),
                    ));
                }
            };
            Request::Group { group, command }
        }
        Command::Hdsrfctl { link, mode: Mode::Start, .. } => Request::Start { links: vec![control.link(link).await?] },
        Command::Hdsrfctl { link, mode: Mode::Import(method), .. } => {
            Request::Resume { link: control.link(link).await?, method: Some(method) }
        }
        Command::Hdsrfctl { link, mode: Mode::Pause { at_event }, .. } => {
            Request::Pause { link: control.link(link).await?, at_event }
        }
        Command::Hdeevent { link, number, code } => Request::Event {
            link: control.link(link).await?,
            code: number.or(code).expect("one of the two is required"),
        },
        Command::Hdssamqin(options) => return files::load(options, folder).await,
        Command::Hdsstate { link } => {
            let Status { mut links, groups, .. } = control.status().await?;
            links.retain(|one| link.as_ref().is_none_or(|name| one.name == *name));
            links.iter().for_each(|link| print::out(state(link)));
            for group in groups.iter().filter(|group| links.iter().any(|link| group.links.contains(&link.name))) {
                let point = group.sync_point.map_or("-".into(), |number| number.to_string());
                print::out(format_args!(
                    "group {}\n  state           {}\n  sync point      {point}",
                    group.name,
                    print::word(&group.state)
                ));
            }
            return link
                .filter(|_| links.is_empty())
                .map_or(Ok(()), |name| Err(Fault::Usage(format!("there is no link named {name}"))));
        }
    };
    control.command(request).await
}

fn state(link: &LinkStatus) -> String {
    let Counts { transactions, inserts, updates, deletes, truncates, settled } = link.counts;
    let [read, write] =
        [link.read_position, link.write_position].map(|position| position.map_or("-".into(), |at| at.to_string()));
    let mut lines = vec![
        format!("link {}", link.name),
        format!("state           {}", print::word(&link.state)),
        format!("method          {}", if link.method == Method::Table { "tbl" } else { "trn" }),
        format!("read position   {read}"),
        format!("write position  {write}"),
        format!("transactions    {transactions}"),
        format!("inserts         {inserts}"),
        format!("updates         {updates}"),
        format!("deletes         {deletes}"),
        format!("truncates       {truncates}"),
        format!("settled         {settled}"),
    ];
    lines.extend(link.import_groups.iter().map(|group| format!("import group    {}", print::import_group(group))));
    lines.extend(link.error.iter().map(|error| format!("error           {error}")));
    lines.join("\n  ")
}
