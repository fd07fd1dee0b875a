//! Pauses between attempts.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_secs(2);
/// An attempt that lasts this long did useful work, so the next failure starts afresh.
const HEALTHY: Duration = Duration::from_secs(10);

/// A pause that doubles with each quick failure, with jitter so that links do not retry in step.
pub struct Backoff {
    next: Duration,
    longest: Duration,
    attempt_began: Instant,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::up_to(LONGEST)
    }
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { next: FIRST.min(longest), longest, attempt_began: Instant::now() }
    }

    /// May be cancelled.
    pub async fn pause(&mut self) {
        if self.attempt_began.elapsed() > HEALTHY {
            self.next = FIRST.min(self.longest);
        }
        let pause = self.next.mul_f64(rand::random_range(0.5..1.0));
        self.next = (self.next * 2).min(self.longest);
        tokio::time::sleep(pause).await;
        self.attempt_began = Instant::now();
    }
}
