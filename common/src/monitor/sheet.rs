//! Metrics, and the two places where their values go.

use metrics::{Label, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder};

use super::catalog;

/// A name that ends in `_total` is a counter's, and a metric with buckets is a histogram.
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub buckets: &'static [f64],
}

type Labels<'a> = &'a [(&'static str, &'a str)];

fn owned(labels: Labels) -> Vec<Label> {
    labels.iter().map(|(name, value)| Label::new(*name, value.to_string())).collect()
}

impl Metric {
    fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }

    fn describe(&self) {
        match self.buckets {
            [] if self.is_counter() => describe_counter!(self.name, self.help),
            [] => describe_gauge!(self.name, self.help),
            _ => describe_histogram!(self.name, self.help),
        }
    }

    /// Adds to the recording, if there is one.
    pub fn observe(&self, labels: Labels, value: f64) {
        histogram!(self.name, owned(labels)).record(value);
    }

    /// Likewise.
    pub fn count(&self, labels: Labels) {
        counter!(self.name, owned(labels)).increment(1);
    }
}

/// What has been observed and counted since the process started.
#[derive(Clone)]
pub struct Recording(PrometheusHandle);

impl Recording {
    /// A process has at most one.
    pub fn start() -> Self {
        let mut builder = PrometheusBuilder::new();
        for metric in catalog::ALL.iter().filter(|metric| !metric.buckets.is_empty()) {
            let name = Matcher::Full(metric.name.into());
            builder = builder.set_buckets_for_metric(name, metric.buckets).expect("it has buckets");
        }
        let handle = builder.install_recorder().expect("this is the only recording");
        catalog::ALL.iter().for_each(|metric| metric.describe());
        Self(handle)
    }

    /// Sorts observations into their buckets. Until then each takes memory.
    pub fn keep_up(&self) {
        self.0.run_upkeep();
    }

    pub fn render(&self) -> String {
        self.0.render()
    }
}

/// The figures of one moment.
pub struct Sheet(PrometheusRecorder);

impl Default for Sheet {
    fn default() -> Self {
        Self(PrometheusBuilder::new().build_recorder())
    }
}

impl Sheet {
    /// A value that is not known is left out.
    pub fn set(&self, metric: &Metric, labels: Labels, value: impl Figure) {
        let Some(value) = value.figure() else { return };
        metrics::with_local_recorder(&self.0, || {
            metric.describe();
            match metric.is_counter() {
                true => counter!(metric.name, owned(labels)).absolute(value as u64),
                false => gauge!(metric.name, owned(labels)).set(value),
            }
        });
    }

    /// Sets a series for each state, of which only the present one is 1. Their label is `state`.
    pub fn set_state<T: PartialEq + std::fmt::Debug>(&self, metric: &Metric, labels: Labels, all: &[T], present: T) {
        for state in all {
            let word = format!("{state:?}").to_lowercase();
            self.set(metric, &[labels, &[("state", &word)]].concat(), *state == present);
        }
    }

    pub fn render(&self) -> String {
        self.0.handle().render()
    }
}

pub trait Figure {
    fn figure(self) -> Option<f64>;
}

impl Figure for f64 {
    fn figure(self) -> Option<f64> {
        Some(self)
    }
}

impl Figure for u64 {
    fn figure(self) -> Option<f64> {
        Some(self as f64)
    }
}

impl Figure for bool {
    fn figure(self) -> Option<f64> {
        Some(self.into())
    }
}

impl Figure for std::time::SystemTime {
    fn figure(self) -> Option<f64> {
        self.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs().figure()
    }
}

impl<T: Figure> Figure for Option<T> {
    fn figure(self) -> Option<f64> {
        self?.figure()
    }
}
