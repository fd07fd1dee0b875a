//! The `syncline` command.

mod commands;
mod control;
mod help;
mod local;
mod logging;
mod monitoring;
mod preflight;
mod print;
mod systemd;
mod trends;

use std::path::{Path, PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use syncline_common::identity::Role;
use syncline_common::{Fault, Result};

use self::commands::{
    apply, check, conflicts, cutover, demo, drop, hds, import, login, node, queue, recopy, run, serve, start, status,
    stop, token, verify, wait,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Replicates PostgreSQL to PostgreSQL, exactly once.
#[derive(Parser)]
#[command(name = "syncline", version, max_term_width = 110)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Where a node keeps its state, and a control command finds its cluster [default: ~/.local/state/syncline]
    #[arg(long, global = true, env = "SYNCLINE_DATA_DIR", value_name = "DIR", help_heading = "Common options")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Show a link at work between two throwaway servers
    Demo(demo::Options),
    /// List every unmet prerequisite with its fix, and change nothing
    Check(check::Options),
    /// Copy a database and follow it, with all roles in this process
    Run {
        #[command(flatten)]
        links: run::Options,
        #[command(flatten)]
        monitoring: monitoring::Options,
    },
    /// Show each link's state, lag and errors
    Status(status::Options),
    /// Return once the targets show all that the sources have committed
    Wait(wait::Options),
    /// Start links that are stopped or have failed
    Start(start::Options),
    /// Stop links
    Stop(stop::Options),
    /// Pause the import of a link or a group, while reception goes on
    Pause(import::Pause),
    /// Resume the import of a link or a group, or switch a link's method
    Resume(import::Resume),
    /// Raise an event in a link's stream of changes
    Event(import::Event),
    /// Make a sync point in a synchronous group, and wait for it
    Sync(import::SyncPoint),
    /// Show the change that stopped import, with both rows
    Conflicts(conflicts::Options),
    /// Settle that one change, and go on
    Resolve(conflicts::Resolve),
    /// Compare a link's two sides while they are in use, and mend the rows that differ
    Verify(verify::Options),
    /// Copy tables again, while the others go on
    Recopy(recopy::Options),
    /// Fence the source's writers, drain the link, and hand over to the target
    Cutover(cutover::Options),
    /// Read a link's import queue, or carry its changes as files
    #[command(subcommand)]
    Queue(queue::Command),
    /// Undo all that a link did, except the copied tables, or forget a group
    Drop(drop::Options),
    /// Store definitions in a cluster, and start the links that are new
    Apply(apply::Options),
    /// Print the stored definitions
    Definitions,
    /// Run a coordinator, which keeps a cluster's state
    Coordinator(serve::CoordinatorOptions),
    /// Run an agent, which reads sources
    Agent(serve::Options),
    /// Run a worker, which writes to targets
    Worker(serve::WorkerOptions),
    /// Print a token with which one node or person can join
    Token(token::Options),
    /// Store the credentials to command or view a cluster from here
    Login(login::Options),
    /// List, drain, remove or recover nodes
    #[command(subcommand)]
    Node(node::Command),
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command, for a package
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// Serve a routine in a shared library, as a worker's child
    #[command(hide = true)]
    RoutineHost { library: PathBuf },
    #[command(flatten)]
    Datareplicator(hds::Command),
}

impl Command {
    /// Only the commands that run a node have these options.
    fn monitoring(&self) -> Option<monitoring::Options> {
        match self {
            Self::Run { monitoring, .. } => Some(*monitoring),
            Self::Coordinator(serve::CoordinatorOptions { node, .. })
            | Self::Agent(node)
            | Self::Worker(serve::WorkerOptions { node, .. }) => Some(node.monitoring),
            _ => None,
        }
    }
}

fn command() -> clap::Command {
    help::with_examples(Arguments::command())
}

fn usual_data_dir() -> Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.ok_or_else(|| Fault::Usage("there is no home folder: give --data-dir".into()))?.join("syncline"))
}

async fn dispatch(arguments: Arguments) -> Result<()> {
    let folder = match &arguments.command {
        Command::RoutineHost { library } => return syncline_routine::library::host(library),
        Command::Completions { shell } => return help::completions(command(), *shell),
        Command::ManPages { folder } => return help::man_pages(command(), folder),
        _ => &arguments.data_dir.map_or_else(usual_data_dir, Ok)?,
    };
    let Some(monitoring) = arguments.command.monitoring() else { return execute(arguments.command, folder).await };
    monitoring.start(folder).await?;
    systemd::supervised(execute(arguments.command, folder)).await
}

async fn execute(command: Command, folder: &Path) -> Result<()> {
    match command {
        Command::Demo(options) => demo::run(options).await,
        Command::Check(options) => check::run(options).await,
        Command::Run { links, .. } => run::run(links, folder).await,
        Command::Status(options) => status::run(options, folder).await,
        Command::Wait(options) => wait::run(options, folder).await,
        Command::Start(options) => start::run(options, folder).await,
        Command::Stop(options) => stop::run(options, folder).await,
        Command::Pause(options) => import::pause(options, folder).await,
        Command::Resume(options) => import::resume(options, folder).await,
        Command::Event(options) => import::event(options, folder).await,
        Command::Sync(options) => import::sync(options, folder).await,
        Command::Conflicts(options) => conflicts::run(options, folder).await,
        Command::Resolve(options) => conflicts::resolve(options, folder).await,
        Command::Verify(options) => verify::run(options, folder).await,
        Command::Recopy(options) => recopy::run(options, folder).await,
        Command::Cutover(options) => cutover::run(options, folder).await,
        Command::Queue(command) => queue::run(command, folder).await,
        Command::Datareplicator(command) => hds::run(command, folder).await,
        Command::Drop(options) => drop::run(options, folder).await,
        Command::Apply(options) => apply::run(options, folder).await,
        Command::Definitions => apply::print_stored(folder).await,
        Command::Coordinator(options) => serve::coordinator(options, folder).await,
        Command::Agent(options) => serve::host::<syncline_agent::Agent>(Role::Agent, options, None, folder).await,
        Command::Worker(options) => {
            serve::host::<syncline_worker::Worker>(Role::Worker, options.node, options.routines, folder).await
        }
        Command::Token(options) => token::run(options, folder).await,
        Command::Login(options) => login::run(options, folder).await,
        Command::RoutineHost { .. } | Command::Completions { .. } | Command::ManPages { .. } => {
            unreachable!("it needs no data folder, and is served above")
        }
        Command::Node(command) => node::run(command, folder).await,
    }
}

fn main() {
    let mut words: Vec<_> = std::env::args_os().collect();
    // Linked under the name of one of Datareplicator's commands, it is that command.
    let called = words.first().and_then(|program| Path::new(program).file_name()?.to_str());
    if let Some(name) = called.filter(|name| hds::Command::has_subcommand(name)).map(String::from) {
        words.splice(..1, ["syncline".into(), name.into()]);
    }
    let arguments =
        Arguments::from_arg_matches(&command().get_matches_from(words)).unwrap_or_else(|error| error.exit());
    let serves = arguments.command.monitoring().is_some();
    arguments.logging.install(serves);
    // Links do their heavy work on threads of their own, so these only move messages.
    let threads = syncline_common::cores().div_ceil(2).min(if serves { 8 } else { 1 });
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.expect("the process can start threads");
    let status = match runtime.block_on(dispatch(arguments)) {
        Ok(()) => 0,
        Err(fault) => {
            print::fault(&fault);
            if matches!(fault, Fault::Usage(_)) { 2 } else { 1 }
        }
    };
    // All state is safe at any instant, so nothing is gained by waiting for other threads.
    std::process::exit(status);
}
