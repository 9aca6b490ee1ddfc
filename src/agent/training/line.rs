//! What one line of a program's output says, apart from any bar in it.

use super::pairs::{Pair, Piece, pieces};
use crate::protocol::{Sample, is_name, normal_name};

const STEPS: [&str; 9] = ["step", "steps", "iter", "iters", "iteration", "it", "update", "updates", "batch"];
const TOTALS: [&str; 4] = ["total_steps", "max_steps", "total_iters", "max_iters"];
/// These may stand before `step` or `epoch` and leave its meaning as it is.
const QUALIFIERS: [&str; 6] = ["global", "train", "training", "trainer", "current", "num"];
/// Before `step` or `epoch`, these make it another number.
const DISQUALIFIERS: [&str; 12] = [
    "per",
    "best",
    "time",
    "max",
    "total",
    "every",
    "warmup",
    "last",
    "start",
    "accum",
    "accumulation",
    "skipped",
];
const TRAINING: [&str; 2] = ["train", "training"];
const EVALUATION: [&str; 12] = [
    "eval",
    "evaluation",
    "evaluating",
    "val",
    "valid",
    "validation",
    "validating",
    "test",
    "testing",
    "dev",
    "predicting",
    "sanity",
];
/// A line that has one of these, or a loss, reports results.
const SCORES: [&str; 14] = [
    "acc",
    "accuracy",
    "ppl",
    "perplexity",
    "reward",
    "f1",
    "auc",
    "bleu",
    "mse",
    "mae",
    "rmse",
    "wer",
    "miou",
    "psnr",
];
/// A line that has one of these lists settings, whatever they are called.
const SETTINGS: [&str; 6] = ["namespace", "config", "args", "arguments", "hparams", "hyperparameters"];
/// These say who wrote the line.
const IDENTIFIERS: [&str; 8] =
    ["rank", "local_rank", "global_rank", "pid", "gpu", "worker", "process", "v_num"];
const MAX_WORDS: usize = 3;

#[derive(Debug, Default)]
pub struct Line {
    pub step: Option<Counter<u64>>,
    pub epoch: Option<Counter<f64>>,
    begins_with_epoch: bool,
    pub total_steps: Option<u64>,
    pub metrics: Vec<(String, String)>,
    /// Whether a metric is one by which training is judged, which a list of settings does not have.
    pub has_result: bool,
    /// Whether it speaks of an evaluation before it speaks of anything else.
    pub is_evaluation: bool,
    /// The words that name no number, in lower case.
    pub words: Vec<String>,
    /// Whether it is a sentence, as `Step 2: loading the data` and `Resuming from step 500` are.
    pub is_prose: bool,
    /// Whether its step is within a sentence, as in the second of those.
    pub only_mentions_step: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counter<T> {
    pub value: T,
    pub total: Option<u64>,
}

impl Line {
    pub fn read(text: &str) -> Self {
        let mut line = Self::default();
        // The word that has made what follows the results of an evaluation, such as `Test` in `Test set: loss 0.3`.
        let mut evaluation: Option<&str> = None;
        let mut has_pair = false;
        for piece in pieces(text) {
            let (Piece::Words(words) | Piece::Pair(Pair { name: words, .. })) = &piece;
            for word in words {
                if is_among(word, &EVALUATION) {
                    evaluation = Some(word);
                    line.is_evaluation |= !has_pair;
                } else if is_among(word, &TRAINING) {
                    evaluation = None;
                }
            }
            match piece {
                Piece::Words(words) if words.iter().any(|word| is_among(word, &SETTINGS)) && !has_pair => {
                    return Self::default();
                }
                Piece::Words(words) => {
                    line.is_prose |= line.step.is_some() || line.epoch.is_some();
                    line.words.extend(words.iter().map(|word| word.to_lowercase()));
                }
                Piece::Pair(pair) => {
                    has_pair |= !IDENTIFIERS.contains(&&*normal_name(&pair.name.join("_")));
                    line.add(pair, evaluation);
                }
            }
        }
        line
    }

    /// Whether it is about a whole epoch, as `Epoch 3/10, loss 0.5` is.
    pub fn is_summary(&self) -> bool {
        self.begins_with_epoch && self.step.is_none()
    }

    /// Whether it speaks of an evaluation anywhere but in a metric's name, as the label `Epoch 3 [Val]` does.
    pub fn names_evaluation(&self) -> bool {
        self.is_evaluation || self.words.iter().any(|word| is_among(word, &EVALUATION))
    }

    fn add(&mut self, Pair { name: words, value, out_of }: Pair, evaluation: Option<&str>) {
        let normal = normal_name(&words.join("_"));
        let parts: Vec<_> = normal.split('_').collect();
        let Some((last, before)) = parts.split_last() else { return };
        let has = |names: &[&str]| parts.iter().any(|part| names.contains(part));
        let is_loss = has(&["loss"]) && !has(&["scale", "weight", "coef", "type"]);
        let is_counter = !is_loss && !has(&SCORES) && !has(&DISQUALIFIERS);
        // `batch 32` is as likely a size.
        let is_step = STEPS.contains(last) && (*last != "batch" || out_of.is_some());
        if TOTALS.contains(&&*normal) {
            self.total_steps = value.parse().ok();
        } else if is_counter && (is_step || *last == "epoch") {
            // `train_steps 5000` is likelier a setting.
            let is_amount = !before.is_empty() && last.ends_with('s');
            let keeps_meaning = before.iter().all(|part| QUALIFIERS.contains(part));
            let is_mention = is_amount || !keeps_meaning;
            self.is_prose |= is_mention;
            let is_plain = keeps_meaning || words.len() > 1;
            let value =
                value.parse::<f64>().ok().filter(|value| (0.0..Sample::MAX_STEP as f64).contains(value));
            let Some(value) = value.filter(|_| is_plain && evaluation.is_none()) else { return };
            if !is_step {
                self.begins_with_epoch |= self.metrics.is_empty();
                self.epoch.get_or_insert(Counter { value, total: out_of });
            } else if value.fract() == 0.0 && (self.step.is_none() || has(&["global"]) || normal == "step") {
                self.step = Some(Counter { value: value as u64, total: out_of });
                self.only_mentions_step = is_mention;
            }
        } else if words.len() <= MAX_WORDS && out_of.is_none() && !IDENTIFIERS.contains(&&*normal) {
            let prefix = evaluation.filter(|_| !has(&EVALUATION) && !has(&TRAINING));
            let name = Vec::from_iter(prefix.into_iter().chain(words)).join("_");
            // `grad_acc=4` is a setting.
            self.has_result |= is_loss || (has(&SCORES) && value.parse::<u64>().is_err());
            // Not `logging.py:96`, nor the epoch in `Train: 3`.
            let is_label = normal.ends_with("_py") || TRAINING.contains(&&*normal);
            if is_name(&name) && !is_label && value.len() <= Sample::MAX_VALUE {
                self.metrics.push((name, value));
            }
        }
    }
}

fn is_among(word: &str, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(word))
}
