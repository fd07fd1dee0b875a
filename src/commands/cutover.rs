//! `cutover`. All that is slow comes before the fence closes.
//!
//! Sealing the fence is the one step that counts. Interrupted before it, the source's writers go on and nothing is
//! lost. Interrupted after it, the target is complete, and the same command does the rest.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use syncline_common::control::{Command, Found, Reversal, ToCoordinator};
use syncline_common::definition::{Definitions, Label, Link, Pattern};
use syncline_common::fault::Unmet;
use syncline_common::pg::quote;
use syncline_common::report::{LinkState, LinkStatus};
use syncline_common::supply::cutover::Readiness;
use syncline_common::supply::{ToAgent, ToWorker};
use syncline_common::transport::Stream;
use syncline_common::{Fault, Position, Result, Side, failpoint};

use super::verify;
use crate::control::{Consent, Control, PATIENCE};
use crate::print;

/// The fence closes once the link catches up this quickly, or has had this many tries at that.
const CAUGHT_UP: Duration = Duration::from_millis(250);
const CATCH_UPS: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    link: Label,
    /// Then carry the target's changes back to the source, by the link LINK-back
    #[arg(long)]
    reverse: bool,
    /// How long the source's writers may be kept waiting, before the cutover gives up
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Do not compare the two sides first
    #[arg(long)]
    no_verify: bool,
    #[command(flatten)]
    consent: Consent,
}

/// Starts a node's next step, and returns its answer.
async fn step<T: DeserializeOwned>(node: &mut Stream, word: impl serde::Serialize) -> Result<T> {
    // If the node no longer listens, it has said why.
    let _ = node.outgoing.send(&word).await;
    node.incoming.receive().await
}

fn warn(notes: &[String]) {
    notes.iter().for_each(|note| eprintln!("warning: {note}"));
}

pub async fn run(options: Options, folder: &Path) -> Result<()> {
    let (link, mut stage) = (&options.link, Stage::Open);
    let back: Option<Label> = format!("{link}-back").parse().ok();
    let outcome =
        super::holding(folder, async |control| cut_over(control, &options, back.as_ref(), &mut stage).await).await;
    let Err(fault) = outcome else { return Ok(()) };
    match stage {
        Stage::Open => Err(fault),
        Stage::Armed => {
            print::fault(&fault);
            drop_standby(&mut Control::new(folder), link, back.as_ref()).await?;
            Err(Fault::Refused("the cutover was given up: the source takes writes, and the link goes on".into()))
        }
        Stage::Sealing => {
            print::fault(&fault);
            Err(Fault::Refused(format!(
                "the source may be fenced: run `syncline cutover {link}` again, which does what is left"
            )))
        }
    }
}

/// How far the command has come, as far as a failure is concerned.
enum Stage {
    Open,
    Armed,
    Sealing,
}

async fn cut_over(control: &mut Control, options: &Options, back: Option<&Label>, stage: &mut Stage) -> Result<()> {
    let link = &options.link;
    let Found { cut_over, reversal, .. } = control.find(link, Side::Target).await?;
    let (at, mut worker) = match cut_over {
        Some(at) => (at, None),
        None => {
            if matches!(control.link_status(link).await?.state, LinkState::Starting | LinkState::Copying) {
                eprintln!("waiting for the copy");
                caught_up(control, link).await?;
            }
            let mut worker = control.open(link, Side::Target, ToWorker::Cutover).await?;
            match worker.incoming.receive().await? {
                Readiness { sealed: Some(at), .. } => (at, Some(worker)),
                readiness => {
                    let way_back = get_ready(control, options, back, readiness).await?;
                    (fence(control, options, way_back, &mut worker, stage).await?, Some(worker))
                }
            }
        }
    };
    *stage = Stage::Sealing;
    // The target is then the source of an earlier cutover, whose fence is still up.
    let mut earlier = None;
    if let Some(Reversal { of, .. }) = reversal
        && control.find(&of, Side::Source).await.is_ok_and(|found| found.cut_over.is_some())
    {
        control.command(Command::Unseal { link: earlier.insert(of).clone() }).await?;
    }
    print::out("The source is fenced, and the target has all that it committed. Move the application now.");
    failpoint::pass("sealed").await;
    if let Some(worker) = &mut worker {
        warn(&step::<Vec<String>>(worker, ()).await?);
    }
    control.command(Command::CutOver { link: link.clone(), at }).await?;
    if let Some(earlier) = earlier {
        let left = |fault| {
            vec![format!(
                "link {earlier} has left triggers that do no harm, and `syncline drop {earlier}` removes them: {fault}"
            )]
        };
        warn(&control.drop_link(&earlier, false).await.unwrap_or_else(left));
    }
    if let Some(back) = back.filter(|_| options.reverse) {
        print::out(match control.find(back, Side::Target).await {
            Ok(_) => format!(
                "link {back} carries the target's changes back, and `syncline cutover {back}` returns to the source"
            ),
            Err(_) => "no link leads back, since the source was fenced by a cutover without --reverse".into(),
        });
    }
    print::out(format_args!("link {link} has ended, and `syncline drop {link}` lifts the fence"));
    Ok(())
}

/// Checks all that can be checked, asks, and compares the sides. Returns the link that is to lead back.
async fn get_ready(
    control: &mut Control,
    options: &Options,
    back: Option<&Label>,
    readiness: Readiness,
) -> Result<Option<(Label, Link)>> {
    let (link, status) = (&options.link, control.link_status(&options.link).await?);
    let definition = control.call::<Definitions>(PATIENCE, &ToCoordinator::Definitions).await?.links.remove(link);
    let unfit = match (&status, &definition) {
        (LinkStatus { group: Some(group), .. }, _) => {
            Some(format!("it is a member of group {group}: first run `syncline drop --group {group}`"))
        }
        (LinkStatus { state: LinkState::Paused | LinkState::Stopped | LinkState::Failed, .. }, _) => Some(format!(
            "its state is {}, and it must be importing: see `syncline status`",
            print::word(&status.state)
        )),
        (_, Some(definition)) if definition.import.delay.is_some_and(|delay| !delay.is_zero()) => {
            Some("it has a delay: take that out first".into())
        }
        _ => readiness
            .irreversible
            .filter(|_| options.reverse)
            .map(|cause| format!("no link can lead back, since {cause}")),
    };
    unfit.map_or(Ok(()), |cause| Err(Fault::Refused(format!("link {link} cannot be cut over: {cause}"))))?;
    drop_standby(control, link, back).await?;

    let mut way_back = None;
    if let Some(mut reversed) = definition.filter(|_| options.reverse).map(|definition| definition.reversed()) {
        let name = back.ok_or_else(|| Fault::Usage(format!("{link}-back is too long a name for a link")))?.clone();
        reversed.exclude.extend(readiness.others.iter().filter_map(|name| Pattern::try_from(name.sql()).ok()));

        let unmet: Vec<Unmet> = control
            .call(PATIENCE, &ToCoordinator::Examine { name: name.clone(), link: reversed.clone().into() })
            .await?;
        if !unmet.is_empty() {
            return Err(Fault::Refused(format!(
                "link {name}, whose source is the present target, lacks what `syncline check --reverse --sql` writes a script for:\n  {}",
                quote::join(unmet, "\n  ")
            )));
        }
        way_back = Some((name, reversed));
    }
    warn(&readiness.warnings);
    let what = format!(
        "This turns away all writes to the source's tables of link {link}, once the target has every row, and ends the link."
    );
    options.consent.obtain_meanwhile(what).await?;
    if !options.no_verify {
        let (report, _) = verify::compare(control, link, false).await?;
        print::out(verify::text(&report));
        verify::judge(&report, link)?;
    }
    Ok(way_back)
}

/// Returns how long that took.
async fn caught_up(control: &mut Control, link: &Label) -> Result<Duration> {
    let began = Instant::now();
    control.call::<()>(PATIENCE, &ToCoordinator::Wait { links: vec![link.clone()] }).await.map(|()| began.elapsed())
}

/// Returns where the target's log ended once it had everything.
async fn fence(
    control: &mut Control,
    options: &Options,
    way_back: Option<(Label, Link)>,
    worker: &mut Stream,
    stage: &mut Stage,
) -> Result<Position> {
    let link = &options.link;
    let mut agent = control.open(link, Side::Source, ToAgent::Fence { limit: options.timeout }).await?;
    agent.incoming.receive::<()>().await?;
    *stage = Stage::Armed;
    // What follows takes the tables as the target has them. From here on, a change of the schema ends the cutover.
    caught_up(control, link).await?;
    warn(&step::<Vec<String>>(worker, ()).await?);
    if let Some((name, definition)) = way_back {
        control
            .command(Command::Reverse { link: link.clone(), name: name.clone(), definition: definition.into() })
            .await?;
        loop {
            match control.link_status(&name).await? {
                LinkStatus { state: LinkState::Stopped, .. } => break,
                LinkStatus { state: LinkState::Failed, error, .. } => {
                    return Err(Fault::Refused(format!("link {name} cannot start: {}", error.unwrap_or_default())));
                }
                _ => tokio::time::sleep(CAUGHT_UP / 5).await,
            }
        }
    }
    for _ in 0..CATCH_UPS {
        if caught_up(control, link).await? < CAUGHT_UP {
            break;
        }
    }

    step::<()>(&mut agent, ()).await?;
    let closed = Instant::now();
    failpoint::pass("fenced").await;
    let drained = async {
        caught_up(control, link).await?;
        step::<Position>(worker, ()).await
    };
    // By then the agent has let the writers go on.
    let late = |_| Fault::Refused("the target did not catch up within --timeout".into());
    let at = tokio::time::timeout(options.timeout, drained).await.map_err(late)??;
    *stage = Stage::Sealing;
    step::<()>(&mut agent, at).await.inspect_err(|fault| {
        if matches!(fault, Fault::Refused(_)) {
            *stage = Stage::Armed;
        }
    })?;
    print::out(format_args!("writers waited {} for the link to drain", print::seconds(closed.elapsed().as_secs_f64())));
    Ok(at)
}

/// Drops the way back of a cutover that did not come about.
async fn drop_standby(control: &mut Control, link: &Label, back: Option<&Label>) -> Result<()> {
    let Some(back) = back else { return Ok(()) };
    if control
        .find(back, Side::Target)
        .await
        .is_ok_and(|found| found.reversal == Some(Reversal { of: link.clone(), from: None }))
    {
        warn(&control.drop_link(back, false).await?);
    }
    Ok(())
}
