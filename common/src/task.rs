//! Keeping slow work off the threads that serve Raft and QUIC.

use tokio::sync::oneshot;
use tracing::Instrument;

use crate::{Fault, Result};

/// Runs work that waits on a disk without holding up other tasks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        Err(_) => std::future::pending().await, // the runtime is shutting down
    }
}

/// Runs a future on a thread and a runtime of its own, where it may compute and sleep as it likes.
/// Dropping the returned future cancels it.
pub async fn on_own_thread<T, F>(name: &str, make: impl FnOnce() -> F + Send + 'static) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T>>,
{
    let (mut sender, receiver) = oneshot::channel();
    let failed = |error: std::io::Error| Fault::Refused(format!("cannot start a thread: {error}"));
    let span = tracing::Span::current();
    let run = move || {
        let outcome =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed).map(|runtime| {
                let outcome = runtime.block_on(async {
                    tokio::select! {
                        outcome = make().instrument(span) => Some(outcome),
                        () = sender.closed() => None,
                    }
                });
                runtime.shutdown_background();
                outcome
            });
        if let Some(outcome) = outcome.unwrap_or_else(|fault| Some(Err(fault))) {
            let _ = sender.send(outcome);
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map_err(failed)?;
    receiver.await.unwrap_or_else(|_| Err(Fault::Refused(format!("the {name} thread panicked, which is a bug"))))
}
