//! A module per command.

pub mod apply;
pub mod check;
pub mod conflicts;
pub mod cutover;
pub mod demo;
pub mod drop;
pub mod hds;
pub mod import;
pub mod login;
pub mod node;
pub mod queue;
pub mod recopy;
pub mod run;
pub mod serve;
pub mod start;
pub mod status;
pub mod stop;
pub mod token;
pub mod verify;
pub mod wait;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use syncline_common::control::{Command, GroupCommand};
use syncline_common::definition::Label;
use syncline_common::{Fault, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::control::Control;

/// One link, or one group.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Subject {
    link: Option<Label>,
    /// A synchronous group, in place of a link
    #[arg(long)]
    group: Option<Label>,
}

impl Subject {
    fn command(&self, for_group: GroupCommand, for_link: impl FnOnce(Label) -> Command) -> Command {
        let of_group = self.group.clone().map(|group| Command::Group { group, command: for_group });
        of_group.or_else(|| self.link.clone().map(for_link)).expect("one of the two is required")
    }
}

/// Parses an argument that is one of some words.
fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(|(word, _)| word))
        .map(move |given| choices.iter().find(|(word, _)| *word == given).expect("the word is a possible one").1)
}

/// Runs a command that holds something on a node, and lets go of that at once, however it ends.
async fn holding(folder: &std::path::Path, work: impl AsyncFnOnce(&mut Control) -> Result<()>) -> Result<()> {
    let (told_to_stop, mut control) = (told_to_stop(), Control::new(folder));
    let outcome = tokio::select! {
        outcome = work(&mut control) => outcome,
        () = told_to_stop => Err(Fault::Refused("the command was interrupted".into())),
    };
    control.hang_up().await;
    outcome
}

/// Completes on SIGTERM or SIGINT. Both are caught from this call on.
fn told_to_stop() -> impl Future<Output = ()> {
    let [mut terminate, mut interrupt] =
        [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| signal(kind).expect("signals can be caught"));
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
