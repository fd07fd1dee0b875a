//! What a node tells systemd, if that has started it.

use std::path::PathBuf;
use std::time::Duration;

use sd_notify::NotifyState;
use syncline_common::monitor;

const STATUS_INTERVAL: Duration = Duration::from_secs(5);

fn notify(states: &[NotifyState]) {
    sd_notify::notify(states).unwrap_or_else(|error| tracing::warn!(%error, "could not notify systemd"));
}

/// The file of a credential that the unit has loaded, unless it is blank, which is how a unit says that it has none.
pub fn credential(name: &str) -> Option<PathBuf> {
    let file = PathBuf::from(std::env::var_os("CREDENTIALS_DIRECTORY")?).join(name);
    std::fs::read(&file).is_ok_and(|content| !content.trim_ascii().is_empty()).then_some(file)
}

/// Runs a node's work, and vouches for it meanwhile.
pub async fn supervised<T>(work: impl Future<Output = T>) -> T {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return work.await;
    }
    let outcome = tokio::select! {
        outcome = work => outcome,
        never = vouch() => never,
    };
    notify(&[NotifyState::Stopping]);
    outcome
}

/// Readiness does not wait for a leader, since the node may be needed to elect one. The watchdog is fed only while
/// both the thread that runs the role and those that serve its connections get their turn.
async fn vouch() -> ! {
    let watchdog = sd_notify::watchdog_enabled();
    monitor::serving().await;
    notify(&[NotifyState::Ready]);
    loop {
        if let Ok(obstacle) = tokio::spawn(async { monitor::obstacle() }).await {
            let status = NotifyState::Status(obstacle.unwrap_or("in touch with the leader"));
            notify(&Vec::from_iter([status].into_iter().chain(watchdog.map(|_| NotifyState::Watchdog))));
        }
        tokio::time::sleep(watchdog.map_or(STATUS_INTERVAL, |limit| STATUS_INTERVAL.min(limit / 3))).await;
    }
}
