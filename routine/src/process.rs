//! A routine's child process. Its pipes are served by threads, so nothing that it does can block its caller.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use syncline_common::definition::Label;
use syncline_common::pg::quote;
use syncline_common::{Fault, Result, blocking, lock};
use tokio::sync::mpsc;

use crate::protocol::{self, Call, Outcome, Reply, Verb};

const MAX_REPLY_BYTES: u64 = 1 << 30;
const MAX_MESSAGE_CHARS: usize = 1000;
/// How long a routine that nobody waits for has to end by itself.
const GRACE: Duration = Duration::from_secs(3);
/// The worker's other variables may hold passwords.
const INHERITED: [&str; 5] = ["PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH"];

#[derive(Clone)]
pub struct Launch {
    /// The folder that the worker's operator has named.
    pub folder: Option<PathBuf>,
    pub link: Label,
    pub timeout: Duration,
    /// A file whose lock keeps a routine from beginning before its last process has ended.
    pub turn: PathBuf,
}

impl Launch {
    /// A routine's file, or else what is wrong with it.
    pub fn find(folder: Option<&Path>, name: &Label) -> Result<PathBuf, String> {
        let folder =
            folder.ok_or("cannot run, since the worker has no folder for routines: start it with --routines DIR")?;
        let file = std::path::absolute(folder.join(&**name)).map_err(|error| error.to_string())?;
        if !file.is_file() {
            Err(format!("is not a file in {}", folder.display()))
        } else if !is_library(name) && nix::unistd::access(&file, nix::unistd::AccessFlags::X_OK).is_err() {
            Err(format!("is not executable: run chmod +x {}", file.display()))
        } else {
            Ok(file)
        }
    }
}

fn is_library(name: &str) -> bool {
    name.ends_with(".so")
}

pub struct Process {
    name: Label,
    timeout: Duration,
    calls: std::sync::mpsc::Sender<Vec<u8>>,
    replies: mpsc::Receiver<Vec<u8>>,
    /// The last line of its standard error.
    said: Arc<Mutex<String>>,
    child: Option<(Child, File)>,
    ended: bool,
}

fn shortened(text: &str) -> String {
    quote::one_line(&text.trim().chars().take(MAX_MESSAGE_CHARS).collect::<String>())
}

/// Gives `each` a pipe's lines, cut to a length, until it returns false.
fn read_lines(pipe: impl Read, most_bytes: u64, mut each: impl FnMut(Vec<u8>) -> bool) {
    let (mut reader, mut line) = (BufReader::with_capacity(64 << 10, pipe), Vec::new());
    while reader.by_ref().take(most_bytes).read_until(b'\n', &mut line).is_ok_and(|count| count > 0)
        && each(std::mem::take(&mut line))
    {}
}

fn kill(child: &mut Child) {
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    let _ = child.wait();
}

impl Process {
    /// Starts a routine, and has it begin.
    pub async fn begin(name: &Label, launch: &Launch) -> Result<Self> {
        let failed = |cause: String| Fault::Routine { routine: name.to_string(), cause };
        let (file, turn) = (
            Launch::find(launch.folder.as_deref(), name).map_err(failed)?,
            launch.turn.with_extension(format!("{name}.lock")),
        );
        let turn = blocking(move || {
            File::create(&turn).and_then(|file| file.lock().map(|()| file)).map_err(|error| Fault::disk(&turn, error))
        })
        .await?;
        let mut command = Command::new(if is_library(name) { Path::new("/proc/self/exe") } else { &file });
        if is_library(name) {
            command.arg0("syncline").arg("routine-host").arg(&file);
        }
        let inherited = |(name, _): &(std::ffi::OsString, _)| {
            name.to_str().is_some_and(|name| INHERITED.contains(&name) || name.starts_with("ROUTINE_"))
        };
        command
            .env_clear()
            .envs(std::env::vars_os().filter(inherited))
            .current_dir(file.with_file_name(""))
            .process_group(0);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|error| {
            failed(format!("cannot be started: {error}; a script needs a first line such as #!/usr/bin/env python3, with no CR at its end"))
        })?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are pipes");
        };
        let ((calls, called), (reply, replies), said) =
            (std::sync::mpsc::channel::<Vec<u8>>(), mpsc::channel(2), Arc::<Mutex<String>>::default());
        let (last, routine, span) = (said.clone(), name.clone(), tracing::Span::current());
        std::thread::spawn(move || called.iter().try_for_each(|line| stdin.write_all(&line)));
        // Once nobody listens, replies are still read, or the routine could not get to its end.
        std::thread::spawn(move || {
            read_lines(stdout, MAX_REPLY_BYTES, |line| reply.blocking_send(line).is_ok() || reply.is_closed())
        });
        std::thread::spawn(move || {
            read_lines(stderr, 4 * MAX_MESSAGE_CHARS as u64, |line| {
                let line = shortened(&String::from_utf8_lossy(&line));
                span.in_scope(|| tracing::info!(%routine, "{line}"));
                *lock(&last) = line;
                true
            })
        });
        let mut process = Self {
            name: name.clone(),
            timeout: launch.timeout,
            calls,
            replies,
            said,
            child: Some((child, turn)),
            ended: false,
        };
        process.send(&Call {
            protocol: Some(protocol::VERSION),
            link: Some((&*launch.link).into()),
            ..Call::of(Verb::Begin, Vec::new())
        });
        process.confirm().await.map(|()| process)
    }

    pub fn fault(&self, cause: impl Into<String>) -> Fault {
        Fault::Routine { routine: self.name.to_string(), cause: cause.into() }
    }

    /// A routine that has gone shows by its missing reply.
    pub fn send(&self, call: &Call<'_>) {
        let _ = self.calls.send(protocol::line(call));
    }

    /// The line that answers the oldest call that has had none.
    pub async fn receive(&mut self) -> Result<Vec<u8>> {
        let cause = match tokio::time::timeout(self.timeout, self.replies.recv()).await {
            Ok(Some(line)) => return Ok(line),
            Ok(None) => {
                // Its exit status and its last words come a moment after its pipe closes.
                tokio::time::sleep(Duration::from_millis(100)).await;
                let status = self.child.as_mut().and_then(|(child, _)| child.try_wait().ok().flatten());
                status.map_or("closed its output".into(), |status| format!("ended ({status})"))
            }
            Err(_) => format!(
                "gave no reply within the routine_timeout of {:?}; it must flush each line that it writes",
                self.timeout
            ),
        };
        self.child.iter_mut().for_each(|(child, _)| kill(child));
        let said = Some(lock(&self.said).clone()).filter(|said| !said.is_empty());
        Err(self.fault(cause + &said.map_or(String::new(), |said| format!(", after saying: {said}"))))
    }

    /// What a reply makes of `count` changes. It is empty if it keeps them all.
    pub fn outcomes<'a>(&self, line: &'a [u8], count: usize) -> Result<Vec<Outcome<'a>>> {
        // The reply itself is not shown, since it holds rows.
        let reply: Reply = serde_json::from_slice(line).map_err(|error| {
            self.fault(format!(
                "wrote something that is no reply ({}); all else belongs on its standard error",
                shortened(&error.to_string())
            ))
        })?;
        match reply {
            Reply { error: Some(error), .. } => Err(self.fault(format!("failed: {}", shortened(&error)))),
            Reply { results: Some(results), .. } if results.len() != count => {
                Err(self.fault(format!("gave {} results for {count} changes", results.len())))
            }
            Reply { results, .. } => Ok(results.unwrap_or_default()),
        }
    }

    async fn confirm(&mut self) -> Result<()> {
        let line = self.receive().await?;
        self.outcomes(&line, 0).map(drop)
    }

    /// Has it end, and waits until it has said so. Every call before must have been answered.
    pub async fn end(mut self) -> Result<()> {
        self.send(&Call::of(Verb::End, Vec::new()));
        self.ended = true;
        self.confirm().await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.ended {
            self.send(&Call::of(Verb::End, Vec::new()));
        }
        let Some((mut child, turn)) = self.child.take() else { return };
        std::thread::spawn(move || {
            let began = Instant::now();
            while matches!(child.try_wait(), Ok(None)) {
                if began.elapsed() > GRACE {
                    kill(&mut child);
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            drop(turn);
        });
    }
}
