//! Monitoring, systemd and the command line, against real servers and the real tools. What needs Docker or a package
//! is in the scripts beside this file, which `make test-deploy` runs.

mod metrics;
mod prometheus;
mod systemd;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::Command;

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    std::fs::read_to_string(checkout(path)).unwrap()
}

/// Runs a program that must succeed, and returns all that it printed.
#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}
