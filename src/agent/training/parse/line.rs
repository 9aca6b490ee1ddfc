//! What one line of a program's output says, apart from any bar in it.

use super::numbers;
use super::pairs::{Pair, Token, tokens};
use super::wanted::Wanted;
use crate::protocol::{is_name, loss_rank, normal_name};

const STEPS: [&str; 9] = ["step", "steps", "iter", "iters", "iteration", "it", "update", "updates", "batch"];
const TOTALS: [&str; 4] = ["total_steps", "max_steps", "total_iters", "max_iters"];
/// These may stand before `step` or `epoch` and leave its meaning as it is.
const QUALIFIERS: [&str; 7] = ["global", "train", "training", "trainer", "current", "num", "starting"];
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
const EVALUATION: [&str; 16] = [
    "eval",
    "evaluate",
    "evaluated",
    "evaluation",
    "evaluating",
    "val",
    "valid",
    "validate",
    "validated",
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
    /// Whether it has a step that cannot be read, such as `1K`.
    pub has_unreadable_step: bool,
    pub epoch: Option<Counter<f64>>,
    /// The number of the first epoch, if the line's format says that, and that it counts steps within one.
    pub first_epoch: Option<u64>,
    begins_with_epoch: bool,
    pub total_steps: Option<u64>,
    /// A value that cannot be read is absent.
    pub metrics: Vec<(String, Option<String>)>,
    /// Which of `metrics` is an evaluation's value of the tracked metric, if the training prints that metric too.
    pub evaluated: Option<String>,
    /// Whether a metric is one by which training is judged, which a list of settings does not have.
    pub has_result: bool,
    /// Whether it speaks of an evaluation before it speaks of anything else.
    pub is_evaluation: bool,
    /// The words that name no number, in lower case.
    pub words: Vec<String>,
    /// Whether it is a sentence, as `Step 2: loading the data` and `Resuming from step 500` are.
    pub is_prose: bool,
    /// Whether its step is within a sentence, as in `Resuming from step 500`.
    pub only_mentions_step: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counter<T> {
    pub value: T,
    pub total: Option<u64>,
}

impl Line {
    pub fn read(text: &str, wanted: Option<&Wanted>) -> Self {
        let (mut line, tokens) = (Self::default(), tokens(text));
        // The word that has made what follows the results of an evaluation, such as `Test` in `Test set: loss 0.3`.
        let mut evaluation = evaluation_tag(text, &tokens);
        let (mut has_pair, mut has_settings, mut begins_with_odd_step) = (false, false, false);
        for token in tokens {
            let (words, is_counter) = match &token {
                Token::Words(words) => (&words[..], false),
                Token::Pair(Pair { name, .. }) => (&name[..], Name::new(name).is_counter()),
                _ => (&[][..], false),
            };
            // In `Eval after train step 30, loss 9.9` the training only says when.
            let mut may_end_evaluation = !is_counter || line.has_values();
            for word in words {
                // `val_step 30` says as much as `val step 30`.
                let stem = match word.split_once(['_', '/']) {
                    Some((stem, _)) if is_counter && !word.ends_with('s') => stem,
                    _ => word,
                };
                if is_among(stem, &EVALUATION) {
                    evaluation = Some(stem);
                    line.is_evaluation |= !has_pair;
                    may_end_evaluation = false;
                } else if is_among(word, &TRAINING) && may_end_evaluation {
                    evaluation = None;
                }
            }
            match token {
                Token::Words(words) if words.iter().any(|word| is_among(word, &SETTINGS)) && !has_pair => {
                    has_settings = true;
                }
                Token::Words(words) => {
                    line.is_prose |= line.step.is_some() || line.epoch.is_some();
                    line.words.extend(words.iter().map(|word| word.to_lowercase()));
                }
                Token::Pair(pair) => {
                    let name = Name::new(&pair.name);
                    has_pair |= !IDENTIFIERS.contains(&&*name.0);
                    let is_odd = name.is_plain_step() && numbers::whole(&pair.value).is_none();
                    begins_with_odd_step |= is_odd && evaluation.is_none() && !line.has_values();
                    line.add(&name, pair, evaluation, wanted);
                }
                Token::Unreadable { name: words, is_abbreviated } => {
                    if !Name::new(&words).is_plain_step() {
                        line.metrics.extend(metric_name(&words, evaluation, wanted).map(|name| (name, None)));
                    } else if evaluation.is_none() {
                        line.has_unreadable_step |= is_abbreviated;
                        begins_with_odd_step |= !line.has_values();
                    }
                }
                Token::EpochsFrom(first) => line.first_epoch = Some(first),
            }
        }
        if has_settings {
            return line.results_among_settings(text, wanted);
        }
        // Elsewhere, `step 30ms` and `step: 0.03` are times.
        line.has_unreadable_step |= begins_with_odd_step && line.has_result;
        line
    }

    /// A record such as `{'config': {...}, 'val_loss': 0.3}` may hold a result too.
    fn results_among_settings(mut self, text: &str, wanted: Option<&Wanted>) -> Self {
        let is_result = |name: &str| wanted.map_or(loss_rank(name).is_some(), |wanted| wanted.name == name);
        self.metrics.retain(|(name, value)| text.starts_with('{') && value.is_some() && is_result(name));
        Self { has_result: !self.metrics.is_empty(), metrics: self.metrics, ..Self::default() }
    }

    /// The word by which it says that an evaluation begins, as `Running validation...` does.
    pub fn announced_evaluation(&self) -> Option<&String> {
        let is_over =
            self.words.iter().any(|word| is_among(word, &["done", "finished", "complete", "completed"]));
        let word = self.words.iter().find(|word| is_among(word, &EVALUATION));
        if is_over || self.has_values() { None } else { word }
    }

    pub fn has_values(&self) -> bool {
        self.metrics.iter().any(|(_, value)| value.is_some())
    }

    /// Whether it is about a whole epoch, as `Epoch 3/10, loss 0.5` is.
    pub fn is_summary(&self) -> bool {
        self.begins_with_epoch && self.step.is_none()
    }

    /// Whether it speaks of an evaluation anywhere but in a metric's name, as the label `Epoch 3 [Val]` does.
    pub fn names_evaluation(&self) -> bool {
        self.is_evaluation || self.words.iter().any(|word| is_among(word, &EVALUATION))
    }

    fn add(&mut self, name: &Name, pair: Pair, evaluation: Option<&str>, wanted: Option<&Wanted>) {
        let is_total = TOTALS.contains(&&*name.0);
        // `batch 32` is as likely a size.
        let is_counter = name.is_counter() && (name.last() != "batch" || pair.out_of.is_some());
        if is_total {
            self.total_steps = numbers::whole(&pair.value);
        } else if is_counter {
            self.add_counter(name, &pair, evaluation.is_some());
        }
        let Some(metric) = metric_name(&pair.name, evaluation, wanted) else { return };
        let is_wanted = wanted.is_some_and(|wanted| wanted.may_be(&metric));
        if (is_total || is_counter) && !is_wanted {
            return;
        }
        // An evaluation prints its last batch, and then the mean of all its batches.
        let value = match (pair.out_of, pair.mean) {
            (Some(_), _) => None,
            (None, Some(mean)) if evaluation.is_some() || name.has(&EVALUATION) => Some(mean),
            (None, _) => Some(pair.value),
        };
        if let Some(value) = &value {
            // `grad_acc=4` is a setting.
            let is_score = name.has(&SCORES) && value.parse::<u64>().is_err();
            self.has_result |= is_wanted || name.is_loss() || is_score;
        }
        let bare = wanted.filter(|wanted| wanted.is_printed_bare()).map(|wanted| &*wanted.name);
        if bare.is_some_and(|bare| pair.name == [bare] && metric != bare && loss_rank(bare).is_none()) {
            self.evaluated = Some(metric.clone());
        }
        self.metrics.push((metric, value));
    }

    fn add_counter(&mut self, name: &Name, pair: &Pair, is_evaluation: bool) {
        // `train_steps 5000` is likelier a setting.
        let is_amount = name.0.contains('_') && name.0.ends_with('s');
        let is_mention = is_amount || !name.keeps_meaning();
        self.is_prose |= is_mention;
        if is_evaluation || (!name.keeps_meaning() && pair.name.len() == 1) {
            return;
        }
        let total = pair.out_of;
        if let ("epoch", Some(value)) = (name.last(), numbers::count(&pair.value)) {
            self.begins_with_epoch |= !self.has_values();
            self.epoch.get_or_insert(Counter { value, total });
        } else if let Some(value) = numbers::whole(&pair.value)
            && (self.step.is_none() || name.has(&["global"]) || name.0 == "step")
        {
            self.step = Some(Counter { value, total });
            self.only_mentions_step = is_mention;
        }
    }
}

/// The words before a number, as one [`normal_name`].
struct Name(String);

impl Name {
    fn new(words: &[&str]) -> Self {
        Self(normal_name(&words.join("_")))
    }

    fn last(&self) -> &str {
        self.0.rsplit('_').next().unwrap_or_default()
    }

    /// `acc@1` has `acc`.
    fn has(&self, words: &[&str]) -> bool {
        self.0.split(['_', '@']).any(|part| words.contains(&part))
    }

    fn is_loss(&self) -> bool {
        self.has(&["loss"]) && !self.has(&["scale", "weight", "coef", "type"])
    }

    /// Whether it ends in a word for a step or an epoch, and names no metric of one.
    fn is_counter(&self) -> bool {
        (STEPS.contains(&self.last()) || self.last() == "epoch")
            && !self.is_loss()
            && !self.has(&SCORES)
            && !self.has(&DISQUALIFIERS)
    }

    fn keeps_meaning(&self) -> bool {
        self.0.rsplit('_').skip(1).all(|part| QUALIFIERS.contains(&part))
    }

    fn is_plain_step(&self) -> bool {
        STEPS.contains(&self.last()) && self.last() != "batch" && self.keeps_meaning()
    }
}

/// A word that marks a whole line as an evaluation's even from its end: `split=val`, `(validation)`, `on the test set`.
fn evaluation_tag<'a>(text: &str, tokens: &[Token<'a>]) -> Option<&'a str> {
    let lone_word = |token: &Token<'a>| match token {
        Token::Words(words) if words.len() == 1 => Some(words[0]),
        _ => None,
    };
    let is_key =
        |token| lone_word(token).is_some_and(|key| is_among(key, &["split", "phase", "mode", "stage"]));
    let keyed = tokens.windows(2).filter(|pair| is_key(&pair[0])).map(|pair| &pair[1]);
    let bracketed = if text.trim_end().ends_with([')', ']']) { tokens.last() } else { None };
    if let Some(Token::Words(words)) = tokens.last()
        && let ["on", "the", word, ..] | ["on", word, ..] = words[..]
        && is_among(word, &EVALUATION)
    {
        return Some(word);
    }
    // `(evaluating)` says what comes next.
    keyed
        .chain(bracketed)
        .filter_map(lone_word)
        .find(|word| is_among(word, &EVALUATION) && !word.ends_with("ing"))
}

/// The name under which a value is kept, if these words can be a metric's.
fn metric_name(words: &[&str], evaluation: Option<&str>, wanted: Option<&Wanted>) -> Option<String> {
    let own = Name::new(words);
    let prefix = if own.has(&EVALUATION) || own.has(&TRAINING) { None } else { evaluation };
    let name = Vec::from_iter(prefix.into_iter().chain(words.iter().copied())).join("_");
    // Not `logging.py:96`, nor the epoch in `Train: 3`.
    let is_label = own.0.ends_with("_py") || TRAINING.contains(&&*own.0) || IDENTIFIERS.contains(&&*own.0);
    let is_plausible = words.len() <= MAX_WORDS && !is_label && is_name(&name);
    (is_plausible || wanted.is_some_and(|wanted| wanted.may_be(&name))).then_some(name)
}

fn is_among(word: &str, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(word))
}
