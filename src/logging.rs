//! The log, on standard error.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;

use indicatif::MultiProgress;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// Progress bars, which stay below the log's lines.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
#[group(id = "logging")]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// error, warn, info or debug [default: info for a node, warn otherwise]
    #[arg(long, global = true, env = "SYNCLINE_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
    /// How log lines are written
    #[arg(long, global = true, env = "SYNCLINE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        BARS.suspend(|| std::io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Options {
    pub fn install(&self, serves: bool) {
        let level = self.log_level.unwrap_or(if serves { LevelFilter::INFO } else { LevelFilter::WARN });
        // The libraries report every lost packet and heartbeat, which Syncline's own lines sum up.
        let libraries = if level == LevelFilter::TRACE { LevelFilter::INFO } else { LevelFilter::OFF };
        let registry =
            tracing_subscriber::registry().with(Targets::new().with_default(libraries).with_target("syncline", level));
        let lines =
            tracing_subscriber::fmt::layer().with_writer(|| AboveBars).with_target(false).log_internal_errors(false);
        match self.log_format {
            Format::Json => registry.with(lines.json().flatten_event(true).with_span_list(false)).init(),
            Format::Text => {
                let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                registry.with(lines.with_ansi(colour)).init();
            }
        }
    }
}
