//! What is known of the training itself: its step, its metrics, and the curve of one of them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::{As, DefaultOnError, skip_serializing_none};

use super::{CatchUp, Checkpoint, ConcernType, Finding, Warmth, is_default};

/// The names of the training loss, the likeliest first.
const LOSSES: [&str; 12] = [
    "loss",
    "train_loss",
    "training_loss",
    "loss_train",
    "train_loss_step",
    "lm_loss",
    "total_loss",
    "step_loss",
    "avg_loss",
    "average_loss",
    "reduced_train_loss",
    "actor_loss",
];

/// The training as it stood at one time.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sample {
    /// When a step or a metric last changed, in Unix seconds.
    pub time: i64,
    pub step: Option<u64>,
    pub total_steps: Option<u64>,
    pub epoch: Option<f64>,
    pub remaining_seconds: Option<u64>,
    /// The last value of each, as the program wrote it, or [`Self::WITHDRAWN`].
    pub metrics: BTreeMap<String, String>,
    pub series: Option<Series>,
    /// The first step after 0.
    pub first_step: Option<u64>,
    /// The leader's, at most one of each kind. A later agent may know other kinds.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "As::<DefaultOnError>::deserialize")]
    pub concerns: Vec<Finding>,
    /// Whether the counter that was read as the step has proved wrong, so that earlier values are void.
    #[serde(skip_serializing_if = "is_default")]
    pub is_step_withdrawn: bool,
    /// A rank that exited 0 a while ago, though others still run.
    pub exited_rank: Option<u32>,
    pub checkpoint: Option<Checkpoint>,
    /// A later agent may know other reasons.
    #[serde(deserialize_with = "As::<DefaultOnError>::deserialize")]
    pub warmth: Option<Warmth>,
    /// The leader's, of its latest starts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub catch_ups: Vec<CatchUp>,
    /// Whether a termination message had no room for all of its metrics.
    #[serde(skip_serializing_if = "is_default")]
    pub is_cut: bool,
    /// Whether it was read from a termination message, and not from a running agent.
    #[serde(skip)]
    pub is_saved: bool,
}

/// The steps that a start or a run has covered.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reach {
    pub first: u64,
    /// The step of the tracked metric's first value.
    pub first_value: Option<u64>,
    pub last: u64,
    pub total: Option<u64>,
}

/// The history of the tracked metric.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Series {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub maximize: bool,
    /// In order of step.
    pub curve: Vec<Point>,
    pub best: Option<Point>,
    /// For each step that was asked for, the first value at or after it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub at_steps: BTreeMap<u64, String>,
}

/// A step, and the value at it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point(pub u64, pub String);

/// Where a number comes from. A later variant is trusted over an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    /// A program that counts only epochs has those as its steps.
    Epochs,
    Bar,
    #[default]
    Line,
    Pattern,
    Endpoint,
    File,
}

/// What a member tells the leader of its replica.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    /// The `MUSTER_RESTARTS` of the start.
    pub start: u32,
    /// Where the sample's step comes from.
    pub source: Option<Source>,
    pub sample: Sample,
}

impl Sample {
    pub const MAX_METRICS: usize = 32;
    pub const MAX_NAME: usize = 64;
    pub const MAX_VALUE: usize = 32;
    const MAX_PATH: usize = 512;
    /// The largest whole number that every reader of JSON takes exactly.
    pub const MAX_STEP: u64 = (1 << 53) - 1;
    /// Stands for a value that could not be read, so that no earlier value takes its place.
    pub const WITHDRAWN: &str = "";
    /// Starts a sample's line in a termination message.
    const MARK: &str = "training ";
    /// Starts the line of a sample's [essentials](Self::essentials).
    const ESSENTIALS_MARK: &str = "result ";
    /// The rest of a termination message is kept for the report.
    const MAX_ENCODED: usize = 2304;

    pub fn is_empty(&self) -> bool {
        self.step.is_none() && self.epoch.is_none() && self.metrics.is_empty()
    }

    /// The previous release did not note it, and most runs begin at 1.
    fn known_first_step(&self) -> Option<u64> {
        self.first_step.or((self.step > Some(0)).then_some(1))
    }

    pub fn reach(&self) -> Option<Reach> {
        let first_value = self.series.as_ref().and_then(|series| series.curve.first()).map(|point| point.0);
        Some(Reach {
            first: self.known_first_step()?,
            first_value,
            last: self.step?,
            total: self.total_steps,
        })
    }

    /// The name and value of the training loss.
    pub fn loss(&self) -> Option<(&String, &String)> {
        loss(&self.metrics)
    }

    /// This sample, with what it lacks taken from one of an earlier start.
    pub fn after(mut self, earlier: &Self) -> Self {
        self.checkpoint = self.checkpoint.or_else(|| earlier.checkpoint.clone());
        if self.is_step_withdrawn {
            self.add_metrics(&earlier.metrics);
            return self;
        }
        if self.step.is_none() {
            self.step = earlier.step;
            self.total_steps = self.total_steps.or(earlier.total_steps);
        }
        self.first_step = match self.first_step {
            Some(own) => earlier.known_first_step().or(Some(own)),
            None => earlier.first_step,
        };
        self.epoch = self.epoch.or(earlier.epoch);
        self.time = self.time.max(earlier.time);
        self.series = match (self.series, &earlier.series) {
            (Some(series), Some(before)) if series.name == before.name => Some(series.after(before)),
            (series, before) => series.or_else(|| before.clone()),
        };
        self.add_metrics(&earlier.metrics);
        self
    }

    /// Adds the metrics that it lacks, while there is room.
    pub fn add_metrics(&mut self, metrics: &BTreeMap<String, String>) {
        let tracked = self.series.as_ref().map(|series| &series.name);
        for (name, value) in metrics {
            if self.metrics.len() < Self::MAX_METRICS || Some(name) == tracked {
                self.metrics.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        self.keep_metrics(Self::MAX_METRICS);
    }

    /// Drops metrics down to this many. The tracked one and the training loss go last.
    fn keep_metrics(&mut self, most: usize) {
        let tracked = self.series.as_ref().map(|series| &series.name);
        let mut names: Vec<_> = self.metrics.keys().cloned().collect();
        names.sort_by_key(|name| (Some(name) != tracked, loss_rank(name).is_none()));
        for name in names.iter().skip(most) {
            self.metrics.remove(name);
        }
    }

    /// What is fit for a status. A sample comes from a pod, where anything may have written it.
    pub fn bounded(mut self) -> Self {
        for count in
            [&mut self.step, &mut self.first_step, &mut self.total_steps, &mut self.remaining_seconds]
        {
            count.take_if(|count| *count > Self::MAX_STEP);
        }
        self.metrics
            .retain(|name, value| is_name(name) && (number(value).is_some() || value == Self::WITHDRAWN));
        self.series = self.series.filter(|series| is_name(&series.name)).map(Series::bounded);
        self.keep_metrics(Self::MAX_METRICS);
        self.checkpoint.take_if(|Checkpoint { path, step }| {
            path.len() > Self::MAX_PATH || path.contains(char::is_control) || *step > Some(Self::MAX_STEP)
        });
        self.catch_ups.truncate(CatchUp::MOST);
        self.concerns.truncate(ConcernType::ALL.len());
        for Finding { message, .. } in &mut self.concerns {
            message.truncate(message.floor_char_boundary(Finding::MAX_MESSAGE));
        }
        self
    }

    /// Lines for a termination message. The kubelet may cut it anywhere, so the essentials come first.
    /// If the whole is too long for the room, it loses its curve and then metrics.
    pub fn encode(&self, room: usize) -> String {
        let line =
            |mark, sample: &Self| format!("{mark}{}\n", serde_json::to_string(sample).unwrap_or_default());
        let essentials = self.essentials();
        let first =
            if essentials == *self { String::new() } else { line(Self::ESSENTIALS_MARK, &essentials) };
        let (mut sample, room) = (self.clone(), room.saturating_sub(first.len()).min(Self::MAX_ENCODED));
        loop {
            let whole = line(Self::MARK, &sample);
            match &mut sample.series {
                _ if whole.len() <= room => return first + &whole,
                Some(series) if !series.curve.is_empty() => series.curve.clear(),
                _ if sample.metrics.len() <= 1 => return first,
                _ => {
                    sample.keep_metrics(sample.metrics.len() - 1);
                    sample.is_cut = true;
                }
            }
        }
    }

    /// What a sweep needs: the step, and the tracked metric's last and best values.
    fn essentials(&self) -> Self {
        let mut sample = self.clone();
        sample.keep_metrics(1);
        sample.concerns.clear();
        sample.catch_ups.clear();
        (sample.first_step, sample.checkpoint, sample.warmth) = (None, None, None);
        if let Some(series) = &mut sample.series {
            series.curve.clear();
            series.at_steps.clear();
        }
        sample
    }

    /// Finds the sample in a termination message, or as much of it as the kubelet has left.
    pub fn decode(message: &str) -> Option<Self> {
        let line = |mark| message.lines().find_map(|line| line.strip_prefix(mark));
        let parse = |json: &str| serde_json::from_str::<Self>(json).ok();
        let sample = line(Self::MARK).and_then(parse).or_else(|| {
            let start = line(Self::MARK).and_then(close_after_metrics).as_deref().and_then(parse);
            let mut sample = line(Self::ESSENTIALS_MARK).and_then(parse).or_else(|| start.clone())?;
            sample.add_metrics(&start.unwrap_or_default().metrics);
            Some(Self { is_cut: true, ..sample })
        });
        sample.map(|sample| Self { is_saved: true, ..sample.bounded() })
    }
}

/// A sample's JSON that has been cut short, ended after the last metric that is whole.
fn close_after_metrics(json: &str) -> Option<String> {
    // No name or value has a brace, and only a value's quote comes before a comma.
    let end = json.find('}').or_else(|| json.rfind("\",").map(|quote| quote + 1))?;
    Some(format!("{}}}}}", &json[..end]))
}

impl Series {
    const MAX_POINTS: usize = 64;
    pub const MAX_AT_STEPS: usize = 16;

    /// Adds a value to the curve. A step that has come before means that the training has gone back to it.
    pub fn add(&mut self, point: Point) {
        let Some(value) = number(&point.1).filter(|value| value.is_finite()) else { return };
        self.curve.truncate(self.curve.partition_point(|earlier| earlier.0 < point.0));
        self.curve.push(Point(point.0, shortened(value)));
        self.thin();
        self.consider(point);
    }

    fn after(mut self, earlier: &Self) -> Self {
        let first = self.curve.first().map_or(u64::MAX, |point| point.0);
        self.curve.splice(..0, earlier.curve.iter().take_while(|point| point.0 < first).cloned());
        self.thin();
        let own = std::mem::replace(&mut self.best, earlier.best.clone());
        own.into_iter().for_each(|point| self.consider(point));
        // A resumed program's first value is after every step that it has skipped, but is the value at none of them.
        self.at_steps.extend(earlier.at_steps.clone());
        self
    }

    fn consider(&mut self, point: Point) {
        let score = |point: &Point| number(&point.1).map(|value| if self.maximize { value } else { -value });
        if score(&point) > self.best.as_ref().and_then(score) {
            self.best = Some(point);
        }
    }

    /// Keeps the last point, and the first of each equal stretch of steps. Thinning twice changes nothing.
    fn thin(&mut self) {
        let Some(last) = self.curve.pop() else { return };
        let first = self.curve.first().map_or(last.0, |point| point.0);
        let mut shift = 0;
        while (last.0 >> shift) - (first >> shift) >= Self::MAX_POINTS as u64 - 1 {
            shift += 1;
        }
        self.curve.dedup_by_key(|point| point.0 >> shift);
        self.curve.push(last);
    }

    fn bounded(mut self) -> Self {
        let is_sound = |step: u64, value: &str| step <= Sample::MAX_STEP && number(value).is_some();
        self.curve.retain(|point| is_sound(point.0, &point.1));
        self.curve.sort_by_key(|point| point.0);
        self.thin();
        self.best.take_if(|point| !is_sound(point.0, &point.1));
        let at_steps = self.at_steps.into_iter().filter(|(step, value)| is_sound(*step, value));
        Self { at_steps: at_steps.take(Self::MAX_AT_STEPS).collect(), ..self }
    }
}

/// A name in lower case, with `_` between its words.
pub fn normal_name(name: &str) -> String {
    name.to_lowercase().replace(['/', '-', '.', ' '], "_")
}

/// The name and value of the metric that is likeliest to be the training loss.
pub fn loss(metrics: &BTreeMap<String, String>) -> Option<(&String, &String)> {
    let known = metrics.iter().filter(|(_, value)| *value != Sample::WITHDRAWN);
    let ranked = known.filter_map(|metric| Some((loss_rank(metric.0)?, metric)));
    ranked.min().map(|(_, metric)| metric)
}

/// How likely a name is to be that of the training loss, from 0 for the likeliest.
pub fn loss_rank(name: &str) -> Option<usize> {
    let name = normal_name(name);
    LOSSES.iter().position(|loss| *loss == name)
}

/// Whether a name is that of any loss, the training's or another.
pub fn is_loss(name: &str) -> bool {
    normal_name(name).split('_').any(|part| part == "loss")
}

/// Whether a metric may have this name.
pub fn is_name(name: &str) -> bool {
    let is_plain = |letter: char| letter.is_alphanumeric() || "_-./@".contains(letter);
    (1..=Sample::MAX_NAME).contains(&name.len()) && name.chars().all(is_plain)
}

/// A metric's value, which may be infinite or not a number.
pub fn number(value: &str) -> Option<f64> {
    if value.len() <= Sample::MAX_VALUE { value.parse().ok() } else { None }
}

/// Whether a value is NaN or infinite.
pub fn has_diverged(value: &str) -> bool {
    number(value).is_some_and(|value| !value.is_finite())
}

/// A value to four significant digits.
pub fn shortened(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    let is_plain = rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs());
    if is_plain { rounded.to_string() } else { format!("{rounded:e}") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A start whose loss at each of these steps is `1 / step`.
    fn start(steps: impl IntoIterator<Item = u64>) -> Sample {
        let mut series = Series { name: "loss".into(), ..Series::default() };
        let mut sample = Sample::default();
        for step in steps {
            let value = (1.0 / step as f64).to_string();
            sample.step = Some(step);
            sample.metrics.insert("loss".into(), value.clone());
            series.add(Point(step, value));
        }
        Sample { series: Some(series), ..sample }
    }

    fn steps(sample: &Sample) -> Vec<u64> {
        sample.series.iter().flat_map(|series| &series.curve).map(|point| point.0).collect()
    }

    #[test]
    fn a_resumed_start_replaces_the_steps_that_it_repeats() {
        let resumed = start([3, 4]).after(&start(1..=5));
        assert_eq!((resumed.step, steps(&resumed)), (Some(4), vec![1, 2, 3, 4]));
        assert_eq!(resumed.series.unwrap().best, Some(Point(5, "0.2".into())));
        assert_eq!(Sample::default().after(&start(1..=5)), start(1..=5));
    }

    #[test]
    fn a_long_curve_spans_the_run_evenly() {
        let steps = steps(&start(1_000_001..=1_100_000));
        assert_eq!((steps[0], steps[steps.len() - 1]), (1_000_001, 1_100_000));
        assert!((32..=64).contains(&steps.len()), "{steps:?}");
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] <= 100_000 / 32), "{steps:?}");
    }

    #[test]
    fn the_best_value_follows_the_goal_and_is_never_nan() {
        let mut series = Series { maximize: true, ..Series::default() };
        for (step, value) in (1..).zip(["0.5", "0.912345", "nan", "inf", "0.7"]) {
            series.add(Point(step, value.into()));
        }
        assert_eq!(series.best, Some(Point(2, "0.912345".into())));
        assert_eq!(Vec::from_iter(series.curve.iter().map(|point| &*point.1)), ["0.5", "0.9123", "0.7"]);
    }

    #[test]
    fn a_crowded_sample_fits_a_termination_message_with_its_tracked_metric() {
        let mut sample = start(1..1000);
        let saved = Sample { is_saved: true, ..sample.clone() };
        assert_eq!(Sample::decode(&format!("{{}}\n\"\"\n{}", sample.encode(4096))), Some(saved));
        sample.add_metrics(&(0..99).map(|index| (format!("{index:064}"), "1".repeat(32))).collect());
        assert_eq!(sample.metrics.len(), Sample::MAX_METRICS);
        let encoded = sample.encode(4096);
        assert!(encoded.lines().all(|line| line.len() < Sample::MAX_ENCODED));
        let decoded = Sample::decode(&encoded).unwrap();
        assert_eq!((decoded.loss(), decoded.is_cut), (sample.loss(), true));
    }

    #[test]
    fn a_withdrawn_value_keeps_an_earlier_one_out() {
        let mut later = start([9]);
        later.metrics.insert("loss".into(), Sample::WITHDRAWN.into());
        assert_eq!(Sample::decode(&later.encode(4096)).unwrap().after(&start(1..=5)).loss(), None);
    }

    #[test]
    fn a_pod_cannot_put_other_text_in_a_sample() {
        let forged = r#"training {"step":18446744073709551615,"metrics":{"\u001b[2J":"1","a":"$(x)","b":"2"},
            "series":{"name":"b","curve":[[9,"1"],[2,"x"],[1,"3"]],"best":[1,"\n"],"atSteps":{"1":"y"}}}"#;
        let sample = Sample::decode(&forged.replace('\n', "")).unwrap();
        let expected = r#"{"time":0,"metrics":{"b":"2"},"series":{"name":"b","curve":[[1,"3"],[9,"1"]]}}"#;
        assert_eq!(serde_json::to_string(&sample).unwrap(), expected);
    }

    #[test]
    fn values_are_shortened_to_four_digits() {
        let values = [1.23449, 0.00001234567, 12_345_678.0, -0.5, 0.0, f64::NAN];
        assert_eq!(values.map(shortened), ["1.234", "1.235e-5", "1.235e7", "-0.5", "0", "NaN"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Otherwise the operator would write a status again on seeing its own.
        #[test]
        fn taking_in_a_sample_twice_changes_nothing(
            earlier in prop::collection::btree_set(1..5000u64, 0..200),
            later in prop::collection::btree_set(1..9000u64, 0..200),
        ) {
            let once = start(later.clone()).after(&start(earlier));
            prop_assert!(steps(&once).len() <= Series::MAX_POINTS);
            prop_assert_eq!(&start(later).after(&once), &once);
        }
    }
}
