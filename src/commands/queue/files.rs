//! `queue export` and `queue load`.

use std::io::Write;
use std::path::{Path, PathBuf};

use syncline_common::backoff::Backoff;
use syncline_common::codec::Malformed;
use syncline_common::definition::Label;
use syncline_common::queue_file::{self, Head, Reader, Section};
use syncline_common::supply::ToAgent;
use syncline_common::{Fault, Position, Result, Side, folder};
use tokio::time::Instant;

use crate::control::{Control, PATIENCE};
use crate::print;

#[derive(clap::Args)]
pub struct Export {
    /// May be left out where there is one link
    link: Option<Label>,
    /// The file to write, or the folder for LINK-NUMBER.synq
    #[arg(long, short, value_name = "PATH", default_value = ".")]
    output: PathBuf,
    /// Start at this position, to make up for a file that was lost
    #[arg(long, value_name = "POSITION")]
    after: Option<Position>,
    /// Take in a copy of every table
    #[arg(long)]
    copy: bool,
}

#[derive(clap::Args)]
pub struct Load {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The link to load them into [default: the one that they name]
    #[arg(long, short = 'd')]
    link: Option<Label>,
}

/// Tries again while the link's agent is only starting.
async fn patiently(mut attempt: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let (began, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        match attempt().await {
            Err(Fault::Restart(_) | Fault::Peer { .. }) if began.elapsed() < PATIENCE => backoff.pause().await,
            outcome => return outcome,
        }
    }
}

pub async fn export(Export { link, output, after, copy }: Export, folder: &Path) -> Result<()> {
    let mut control = Control::new(folder);
    let link = control.link(link).await?;
    let home = if output.is_dir() { output.clone() } else { output.with_file_name(".") };
    let write = async || {
        // It gets its name only once it is whole.
        let mut file =
            tempfile::Builder::new().prefix(".synq").tempfile_in(&home).map_err(|error| Fault::disk(&home, error))?;
        let mut agent = control.open(&link, Side::Source, ToAgent::Export { after, copy }).await?;
        let mut bytes = agent.incoming.receive_raw().await?;
        let Section::Head(head) = Section::parse(&bytes)? else {
            return Err(Malformed("a queue file has no head").into());
        };
        let path = if output.is_dir() { output.join(head.usual_name(head.number)) } else { output.clone() };
        if path.exists() {
            return Err(Fault::Refused(format!(
                "{} exists, and may hold changes that are in no other file: give another --output",
                path.display()
            )));
        }
        let failed = |error| Fault::disk(&path, error);
        file.write_all(&[&queue_file::opening()[..], &bytes].concat()).map_err(failed)?;
        while !matches!(Section::parse(&bytes)?, Section::End(_)) {
            bytes = agent.incoming.receive_raw().await?;
            file.write_all(&bytes).map_err(failed)?;
        }
        file.as_file().sync_all().and_then(|()| Ok(file.persist_noclobber(&path)?)).map_err(failed)?;
        folder::sync(&home)?;
        let counted = async { agent.outgoing.send(&()).await.and(agent.incoming.receive::<()>().await) }.await;
        print::out(path.display());
        counted.map_err(|fault| {
            Fault::Refused(format!("the file is whole, but the next one will hold its changes again: {fault}"))
        })
    };
    patiently(write).await
}

pub async fn load(Load { files, link }: Load, folder: &Path) -> Result<()> {
    let verify = |path: PathBuf| {
        Reader::verify(&path)
            .map(|head| (path, head))
            .map_err(|fault| Fault::Refused(format!("{fault}\n  nothing was loaded")))
    };
    let mut files: Vec<(PathBuf, Head)> = files.into_iter().map(verify).collect::<Result<_>>()?;
    files.sort_by_key(|(_, head)| (head.span.0, head.number));
    let (mut control, link) = (Control::new(folder), link.unwrap_or_else(|| files[0].1.link.clone()));
    let send = async || {
        let named = files.iter().map(|(path, head)| (path.display().to_string(), head.clone())).collect();
        let mut agent = control.open(&link, Side::Source, ToAgent::Load(named)).await.map_err(|fault| match fault {
            Fault::Usage(cause) => Fault::Refused(format!("cannot load {}: {cause}", files[0].0.display())),
            fault => fault,
        })?;
        for ((path, _), is_new) in files.iter().zip(agent.incoming.receive::<Vec<bool>>().await?) {
            if is_new {
                let (mut file, mut sent) = (Reader::open(path)?, Ok(()));
                while let Some((_, bytes)) = file.section()?.filter(|_| sent.is_ok()) {
                    sent = agent.outgoing.send_raw(bytes).await;
                }
                // If the agent no longer listens, it has said why.
                let _ = agent.outgoing.send_raw(Default::default()).await;
                agent.incoming.receive::<()>().await?;
            }
            print::out(format_args!("{}: {}", path.display(), if is_new { "loaded" } else { "was already loaded" }));
        }
        Ok(())
    };
    patiently(send).await
}
