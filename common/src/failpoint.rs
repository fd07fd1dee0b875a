//! Places at which a test can hold a process, in order to kill something at just that step. Release builds have none.

use std::path::Path;
use std::time::Duration;

/// If the folder in `SYNCLINE_FAILPOINTS` has a file of this name, renames it to `name.held`, and waits until that is gone.
pub async fn pass(name: &str) {
    let Some(folder) = cfg!(debug_assertions).then(|| std::env::var_os("SYNCLINE_FAILPOINTS")).flatten() else {
        return;
    };
    let armed = Path::new(&folder).join(name);
    let held = armed.with_extension("held");
    if std::fs::rename(armed, &held).is_ok() {
        while held.exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}
