//! The leader's view of the whole gang's training, over all the starts that it has led.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::tracker::stages::{Evidence, is_placeholder};
use crate::protocol::{Checkpoint, Sample, Update, Warmth};

/// In most programs every replica says the same, so a few are enough.
const MAX_REPLICAS: usize = 8;

#[derive(Default)]
pub struct Board {
    earlier: Sample,
    /// The `MUSTER_RESTARTS` of the latest start.
    start: u32,
    /// Each replica's last update. The one that knows the training best comes first.
    replicas: Vec<(u32, Update)>,
    exited_rank: Option<u32>,
    checkpoint: Option<Checkpoint>,
    /// By replica.
    warmth: BTreeMap<u32, Warmth>,
}

impl Board {
    pub fn begin(&mut self, start: u32) {
        if start > self.start {
            *self = Self { earlier: self.sample(), start, ..Self::default() };
        }
    }

    pub fn post(&mut self, replica: u32, mut update: Update) {
        self.begin(update.start);
        if update.start == self.start {
            self.exited_rank = self.exited_rank.or(update.sample.exited_rank);
            update.sample = update.sample.bounded();
            // Every replica knows the checkpoint that the start began with, and only rank 0's a later one.
            if let Some(known) = update.sample.checkpoint.take()
                && self.checkpoint.as_ref().is_none_or(|last| last.step <= known.step)
            {
                self.checkpoint = Some(known);
            }
            self.warmth.extend(update.sample.warmth.map(|warmth| (replica, warmth)));
            self.replicas.retain(|(other, _)| *other != replica);
            self.replicas.push((replica, update));
            self.replicas
                .sort_by_cached_key(|(index, it)| (Reverse((it.source, evidence(&it.sample))), *index));
            self.replicas.truncate(MAX_REPLICAS);
        }
    }

    pub fn sample(&self) -> Sample {
        self.of_start().after(&self.earlier)
    }

    /// The step of the replica that knows it best, and the metrics of all. Megatron prints from its last rank.
    pub fn of_start(&self) -> Sample {
        let mut samples = self.replicas.iter().map(|(_, update)| &update.sample);
        let mut sample = samples.next().cloned().unwrap_or_default();
        for other in samples {
            sample.series = sample.series.or_else(|| other.series.clone());
            sample.time = sample.time.max(other.time);
            sample.add_metrics(&other.metrics);
        }
        let (checkpoint, warmth) = (self.checkpoint.clone(), self.warmth.values().max().copied());
        Sample { exited_rank: self.exited_rank, checkpoint, warmth, ..sample }
    }
}

/// In a pipeline, only the replicas of the last stage have a real loss.
fn evidence(sample: &Sample) -> Option<Evidence> {
    let curve = sample.series.as_ref().map_or(&[][..], |series| &series.curve);
    match sample.loss() {
        _ if sample.is_empty() => None,
        Some((name, value)) if is_placeholder(name, value) => Some(Evidence::Placeholder),
        _ if curve.windows(2).any(|points| points[0].1 != points[1].1) => Some(Evidence::Changing),
        _ => Some(Evidence::Constant),
    }
}
