//! Sharing a link's lag out among its stages.
//!
//! The agent measures the age of the oldest transaction that it has decoded, by the source's clock alone. That says
//! nothing of log that is not decoded yet, or of where the time went. So the leader remembers where the source's log
//! ended each time that it asked, by its own monotonic clock. No two clocks are ever compared.

use std::collections::VecDeque;
use std::time::Instant;

use syncline_common::Position;
use syncline_common::report::{ByStage, Extraction, Import};

/// An agent passes over log with no linked changes in it only every few seconds, and a source may flush part of a
/// record. Neither is lag.
const DECODE_GRACE_SECONDS: f64 = 5.0;
const DECODE_GRACE_BYTES: u64 = 64 << 10;
const MOST_SIGHTINGS: usize = 512;

/// Where the source's log has been seen to end, oldest first.
#[derive(Default)]
pub struct Trail(VecDeque<(Position, Instant)>);

impl Trail {
    pub fn note(&mut self, agent: &Extraction, worker: &Import, now: Instant) {
        // A new agent may know of less log than the old one did.
        self.0.retain(|(end, _)| Some(*end) > worker.received && Some(*end) <= agent.source_position);
        if self.0.len() >= MOST_SIGHTINGS {
            self.0 = self.0.iter().copied().step_by(2).collect();
        }
        let is_new = |end: &Position| self.0.back().is_none_or(|(last, _)| last < end);
        self.0.extend(agent.source_position.filter(is_new).map(|end| (end, now)));
    }

    /// The log that follows `position` is at least this old.
    fn age(&self, position: Option<Position>, now: Instant) -> f64 {
        let first = position.and_then(|position| self.0.iter().find(|(end, _)| *end > position));
        first.map_or(0.0, |(_, seen)| now.duration_since(*seen).as_secs_f64())
    }

    /// The shares add up to the link's lag.
    pub fn shares(&self, agent: &Extraction, worker: &Import, now: Instant) -> Option<ByStage<f64>> {
        let undecoded = agent.source_position?.bytes_since(agent.extracted_position?);
        let decode = self.age(agent.extracted_position, now);
        let decode = if undecoded > DECODE_GRACE_BYTES && decode > DECODE_GRACE_SECONDS { decode } else { 0.0 };
        let rest = (agent.lag_seconds? - decode).max(0.0);
        let send = match worker.received {
            received if received >= agent.extracted_position => 0.0,
            Some(_) if !worker.drained => (self.age(worker.received, now) - decode).clamp(0.0, rest),
            _ => rest,
        };
        Some(ByStage { decode, send, import: rest - send })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Each sighting is ten seconds after the last: the source's log, the two queues' ends, and the agent's lag.
    fn shares(drained: bool, sightings: &[([u64; 3], f64)]) -> [f64; 3] {
        let (mut trail, mut now, mut shares) = (Trail::default(), Instant::now(), None);
        for (positions, lag) in sightings {
            let [source_position, extracted_position, received] = positions.map(|at| Some(Position(at)));
            let agent =
                Extraction { source_position, extracted_position, lag_seconds: Some(*lag), ..Default::default() };
            let worker = Import { received, drained, ..Import::default() };
            now += Duration::from_secs(10);
            trail.note(&agent, &worker, now);
            assert!(trail.0.len() <= MOST_SIGHTINGS);
            shares = trail.shares(&agent, &worker, now);
        }
        shares.map(|ByStage { decode, send, import }| [decode, send, import]).unwrap()
    }

    #[test]
    fn an_idle_link_has_none() {
        assert_eq!(shares(true, &[([MIB + 8192, MIB, MIB], 0.0); 9]), [0.0; 3]);
        assert_eq!(shares(true, &[([2 * MIB, MIB, MIB], 0.0), ([3 * MIB, 2 * MIB, 2 * MIB], 0.0)]), [0.0; 3]);
    }

    #[test]
    fn log_that_is_not_decoded_is_lag_of_which_the_agent_knows_nothing() {
        assert_eq!(shares(true, &[([2 * MIB, MIB, MIB], 0.0); 4]), [30.0, 0.0, 0.0]);
        let long: Vec<_> = (2..=2002).map(|end| ([end * MIB, MIB, MIB], 0.0)).collect();
        assert_eq!(shares(true, &long), [20_000.0, 0.0, 0.0]);
    }

    #[test]
    fn lag_is_laid_on_the_stage_that_holds_it() {
        assert_eq!(shares(false, &[([MIB, MIB, MIB], 70.0)]), [0.0, 0.0, 70.0]);
        assert_eq!(shares(true, &[([2 * MIB, 2 * MIB, MIB], 70.0)]), [0.0, 70.0, 0.0]);
        let backed_up =
            [([2 * MIB, 2 * MIB, MIB], 40.0), ([3 * MIB, 2 * MIB, MIB], 50.0), ([4 * MIB, 2 * MIB, MIB], 60.0)];
        assert_eq!(shares(false, &backed_up), [10.0, 10.0, 40.0]);
    }
}
