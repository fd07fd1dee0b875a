//! The HTTP listener behind `--metrics`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use syncline_common::monitor::{self, Recording, Sheet, catalog};
use syncline_common::{Fault, Result};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Callers are not authenticated, so they must not be able to take the file descriptors that links need.
const MOST_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, clap::Args)]
#[group(id = "monitoring")]
pub struct Options {
    /// The TCP address to serve /metrics, /healthz and /readyz on. A port alone means loopback
    #[arg(long, value_name = "ADDR", env = "SYNCLINE_METRICS", value_parser = crate::commands::serve::listening)]
    metrics: Option<SocketAddr>,
}

impl Options {
    /// Serves for as long as the process runs.
    pub async fn start(self, folder: &Path) -> Result<()> {
        let Some(address) = self.metrics else { return Ok(()) };
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Fault::Refused(format!("cannot listen on TCP {address}: {error}; choose another --metrics"))
        })?;
        let pages = Arc::new(Pages { recording: Recording::start(), folder: folder.into() });
        tokio::spawn(keep_up(pages.clone()));
        tokio::spawn(accept(listener, pages));
        Ok(())
    }
}

async fn keep_up(pages: Arc<Pages>) -> ! {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        pages.recording.keep_up();
    }
}

async fn accept(listener: TcpListener, pages: Arc<Pages>) -> ! {
    let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let seat = seats.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let pages = pages.clone();
        tokio::spawn(async move {
            let answer = service_fn(|request: hyper::Request<_>| {
                let (pages, (head, _)) = (&pages, request.into_parts());
                async move {
                    let (status, text) = pages.answer(&head.method, head.uri.path()).await;
                    let kind = "text/plain; version=0.0.4; charset=utf-8";
                    Response::builder().status(status).header(CONTENT_TYPE, kind).body(text)
                }
            });
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), answer);
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
            drop(seat);
        });
    }
}

struct Pages {
    recording: Recording,
    folder: PathBuf,
}

impl Pages {
    async fn answer(&self, method: &Method, path: &str) -> (StatusCode, String) {
        match path {
            _ if ![Method::GET, Method::HEAD].contains(method) => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
            "/metrics" => (StatusCode::OK, self.metrics().await),
            "/healthz" => (StatusCode::OK, "alive\n".into()),
            "/readyz" => match monitor::obstacle() {
                None => (StatusCode::OK, "ready\n".into()),
                Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {obstacle}\n")),
            },
            _ => (StatusCode::NOT_FOUND, "the pages are /metrics, /healthz and /readyz\n".into()),
        }
    }

    async fn metrics(&self) -> String {
        let sheet = Sheet::default();
        sheet.set(&catalog::BUILD, &[("version", env!("CARGO_PKG_VERSION"))], true);
        sheet.set(&catalog::READY, &[], monitor::obstacle().is_none());
        if let Ok(disk) = nix::sys::statvfs::statvfs(&self.folder) {
            let block = disk.fragment_size() as f64;
            sheet.set(&catalog::DISK_AVAILABLE, &[], disk.blocks_available() as f64 * block);
            sheet.set(&catalog::DISK_SIZE, &[], disk.blocks() as f64 * block);
        }
        monitor::measure(&sheet).await;
        sheet.render() + &self.recording.render()
    }
}
