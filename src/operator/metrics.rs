//! What the controllers' Prometheus metrics have in common.

use std::fmt::Debug;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

pub type Labels<const N: usize> = [(&'static str, String); N];

pub fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// One object's part of a gauge. It is taken back when dropped, so that the gauge cannot drift.
pub struct Share(Gauge, i64);

impl Share {
    pub fn new(gauge: Gauge, amount: i64) -> Self {
        gauge.inc_by(amount);
        Self(gauge, amount)
    }

    /// A part of the series that has this label.
    pub fn of(gauges: &Gauges, label: &'static str, value: impl Debug, amount: i64) -> Self {
        Self::new(gauges.get_or_create(&[(label, format!("{value:?}"))]).clone(), amount)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.dec_by(self.1);
    }
}

pub type Gauges = Family<Labels<1>, Gauge>;

/// A leader reports every series, zeros included, until it drops this. A standby reports none, so that a sum over
/// replicas is right.
pub struct Shown(Gauges);

impl Shown {
    pub fn new(gauges: &Gauges, label: &'static str, values: &[impl Debug]) -> Self {
        values.iter().for_each(|value| drop(Share::of(gauges, label, value, 0)));
        Self(gauges.clone())
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        self.0.clear();
    }
}
