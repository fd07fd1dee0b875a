//! The sparklines of `status --watch`.

use std::collections::{BTreeMap, VecDeque};

use console::style;
use syncline_common::definition::Label;
use syncline_common::report::Status;

use crate::print;

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MOST_SAMPLES: usize = 120;
const FEWEST_SAMPLES: usize = 10;
/// Two peaks, and the gaps between five columns.
const OTHER_COLUMNS: usize = 2 * 8 + 4 * 2;
/// A lower lag is drawn on this scale, so that the jitter of a link that keeps up does not look like trouble.
const LAG_SCALE_SECONDS: f64 = 0.1;

/// Each link's rate and lag, oldest first.
#[derive(Default)]
pub struct Trends(BTreeMap<Label, VecDeque<[Option<f64>; 2]>>);

impl Trends {
    pub fn note(&mut self, status: &Status) {
        self.0.retain(|name, _| status.links.iter().any(|link| link.name == *name));
        for link in &status.links {
            let samples = self.0.entry(link.name.clone()).or_default();
            samples.push_back([Some(link.changes_per_second), link.lag_seconds]);
            samples.drain(..samples.len().saturating_sub(MOST_SAMPLES));
        }
    }

    pub fn table(&self, columns: usize) -> String {
        let names = self.0.keys().map(|name| name.len()).fold("LINK".len(), usize::max);
        let width = (columns.saturating_sub(names + OTHER_COLUMNS) / 2).clamp(FEWEST_SAMPLES, MOST_SAMPLES);
        let row = |(name, samples): (&Label, &VecDeque<[Option<f64>; 2]>)| {
            let series = |at: usize| Vec::from_iter(samples.iter().rev().take(width).rev().map(|sample| sample[at]));
            let (rates, lags) = (series(0), series(1));
            [
                name.to_string(),
                style(sparkline(&rates, 1.0, width)).cyan().to_string(),
                format!("{:.0}", peak(&rates)),
                style(sparkline(&lags, LAG_SCALE_SECONDS, width)).magenta().to_string(),
                print::seconds(peak(&lags)),
            ]
        };
        print::table(["LINK", "CHANGES/S", "PEAK", "LAG", "PEAK"], self.0.iter().map(row))
    }
}

fn peak(values: &[Option<f64>]) -> f64 {
    values.iter().flatten().copied().fold(0.0, f64::max)
}

/// From zero to the peak, or to `least_scale`. A value that is not known leaves a gap.
fn sparkline(values: &[Option<f64>], least_scale: f64, width: usize) -> String {
    let step = peak(values).max(least_scale) / (BARS.len() - 1) as f64;
    let bars: String =
        values.iter().map(|value| value.map_or(' ', |value| BARS[(value / step).round() as usize])).collect();
    format!("{bars:width$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_is_scaled_from_zero() {
        assert_eq!(sparkline(&[Some(0.0), Some(30.0), None, Some(70.0)], 1.0, 6), "▁▄ █  ");
        assert_eq!(sparkline(&[Some(0.0), Some(0.002)], LAG_SCALE_SECONDS, 2), "▁▁");
    }
}
