//! Finding PostgreSQL's own programs.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Where package managers put one folder per major version, and how each folder's name starts.
const INSTALLATIONS: [(&str, &str); 4] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
];

/// The first folder whose `program` is of major version `least` or later: `PG_BIN`, the `PATH`, then the usual
/// places, newest first. Blocks.
pub fn find(program: &str, least: u32) -> Option<PathBuf> {
    let named = ["PG_BIN", "PATH"].into_iter().filter_map(std::env::var_os);
    let mut folders: Vec<PathBuf> = named.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>()).collect();
    for (parent, prefix) in INSTALLATIONS {
        let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
        let mut installed: Vec<_> =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).collect();
        installed.sort_by_key(|entry| std::cmp::Reverse(entry.file_name()));
        folders.extend(installed.iter().map(|entry| entry.path().join("bin")));
    }
    folders.into_iter().find(|folder| major(&folder.join(program)).is_some_and(|major| major >= least))
}

fn major(program: &Path) -> Option<u32> {
    let printed = program.is_file().then(|| Command::new(program).arg("--version").output().ok())??.stdout;
    String::from_utf8_lossy(&printed).split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
}
