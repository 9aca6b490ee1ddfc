//! Follows one process's lines, and says which of their numbers are steps and metrics.
//!
//! A wrong number is worse than none, so a bar or a counter is believed only once it has shown that it counts
//! training.

use super::bar::{Bar, Style};
use super::count_epochs;
use super::line::{Counter, Line};
use super::wanted::Wanted;
use crate::agent::training::{Count, Reading};
use crate::protocol::{Source, loss_rank};

/// A bar whose label has only these words counts training.
const TRAINING_LABELS: [&str; 14] = [
    "train",
    "training",
    "step",
    "steps",
    "iter",
    "iteration",
    "iterations",
    "fit",
    "fitting",
    "finetuning",
    "fine-tuning",
    "epoch",
    "epochs",
    "progress",
];

#[derive(Default)]
pub struct Reader {
    /// The number of the program's first epoch, if that is known.
    pub first_epoch: Option<u64>,
    /// The total that the program has posted to the endpoint. A bare bar of that length counts the training.
    pub posted_total: Option<u64>,
    /// Whether the program may have skipped its first epochs.
    may_resume: bool,
    /// The last line that named only an epoch, until a bar begins under it.
    heading: Option<Counter<f64>>,
    training: Option<BarState>,
    /// The count and the values that the training's bar last showed, once it had begun.
    last_state: (u64, String),
    /// The last bar with no label, which counts training if a loss is printed before it ends.
    candidate: Option<BarState>,
    /// The most steps that a bar has had in one epoch.
    epoch_size: u64,
    /// The epoch and the step of the last line that named a step.
    named: Option<(Option<f64>, u64)>,
    named_scope: Option<Scope>,
    last_epoch: Option<f64>,
    /// The epoch of the lines that name only a step.
    current_epoch: Option<Counter<f64>>,
    /// The last epoch that has had a summary.
    summarised: Option<Counter<f64>>,
    /// The word by which a line has announced an evaluation, until the next result or step.
    announced: Option<String>,
    wanted: Option<Wanted>,
}

/// What is known of one bar so far.
#[derive(Clone, Copy)]
struct BarState {
    done: u64,
    /// The count that it showed before `done`.
    before: u64,
    total: Option<u64>,
    epoch: Option<Counter<f64>>,
    scope: Scope,
    /// Whether another bar has begun since it ended.
    is_closed: bool,
}

/// What a counter counts the steps of.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Run,
    Epoch,
    /// It has begun again, and nothing says how often.
    Unknown,
}

impl BarState {
    fn is_over(&self) -> bool {
        self.total.is_some_and(|total| self.done >= total)
    }

    fn goes_on_to(&self, done: u64, total: Option<u64>) -> bool {
        // Ranks that share a pipe show each other's bars a little out of order.
        !self.is_closed && total == self.total && (done > 0 || self.done == 0)
    }
}

impl Reader {
    /// The metric that the user has named is read in any line and any bar.
    pub fn new(first_epoch: Option<u64>, may_resume: bool, named: Option<String>) -> Self {
        Self { first_epoch, may_resume, wanted: named.map(Wanted::new), ..Self::default() }
    }

    /// `text` is one line, or one state of a bar, as a terminal would show it.
    pub fn read(&mut self, text: &str) -> Vec<Reading> {
        let bar = Bar::find(text);
        let mut readings = Vec::from_iter(bar.as_ref().and_then(|bar| self.read_bar(bar)));
        let line = self.line_in_context(bar.map_or(text, |bar| bar.rest));
        // An epoch's summary is on another pipe than the bars, and may overtake the end of one or the start of the next.
        if has_loss(&line)
            && !line.is_summary()
            && self.training.is_none()
            && let Some(state) = self.candidate.take_if(|state| state.done > 0 && !state.is_over())
        {
            self.training = Some(state);
            readings.push(Reading { count: Some(self.count(state)), ..Reading::default() });
        }
        readings.push(self.read_line(line));
        if let Some(wanted) = &mut self.wanted {
            readings.iter_mut().for_each(|reading| wanted.complete(&mut reading.metrics));
        }
        readings
    }

    fn line_in_context(&mut self, text: &str) -> Line {
        let wanted = self.wanted.as_ref();
        let line = Line::read(wanted.and_then(|wanted| wanted.row(text)).as_deref().unwrap_or(text), wanted);
        let has_counter = line.step.is_some() || line.epoch.is_some();
        if let Some(word) = line.announced_evaluation() {
            // Where the training's own lines have a step, a bare `Loss: 9.9` after this is not one of them.
            self.announced = self.named.and(Some(word.clone()));
        } else if has_counter {
            self.announced = None;
        } else if line.has_result
            && let Some(word) = self.announced.take()
        {
            return Line::read(&format!("{word}: {text}"), wanted);
        }
        line
    }

    fn read_line(&mut self, mut line: Line) -> Reading {
        let (count, is_believed) = match !line.has_result && (line.is_prose || line.is_evaluation) {
            true => (None, false),
            false => self.count_line(&line),
        };
        if !line.has_result && !is_believed {
            // A line whose only result cannot be read still withdraws the one before.
            line.metrics.retain(|(_, value)| value.is_none());
            return Reading { metrics: line.metrics, ..Reading::default() };
        }
        let epoch = line.epoch.map(|epoch| epoch.value);
        Reading { count, epoch, metrics: line.metrics, evaluated: line.evaluated, source: Source::Line }
    }

    /// With no result beside it, a counter may be a setting. So this also says whether it has been seen to rise.
    fn count_line(&mut self, line: &Line) -> (Option<Count>, bool) {
        let last_epoch = self.last_epoch;
        self.see_epoch(line.epoch);
        if let (Some(first), Some(_)) = (line.first_epoch, line.epoch) {
            self.first_epoch.get_or_insert(first);
            self.named_scope = Some(Scope::Epoch);
        }
        match (line.step, line.epoch) {
            (Some(step), _) => {
                let before = self.named;
                let count = self.count_named(step, line);
                let has_risen = before.is_some() && before < self.named;
                // A sentence such as `Resumed from step 500, loss 0.4` may never come again.
                ((has_risen || !line.only_mentions_step).then_some(count), has_risen)
            }
            (None, _) if line.has_unreadable_step && self.named.is_some() => {
                (Some(Count { source: Source::Line, step: None, total: None }), true)
            }
            (None, Some(epoch)) => {
                if !line.has_values() {
                    self.heading = Some(epoch);
                }
                if !line.has_result {
                    self.current_epoch = Some(epoch);
                } else if line.is_summary() {
                    self.summarised = Some(epoch);
                }
                (count_epochs(epoch.value, epoch.total), last_epoch.is_some_and(|last| last < epoch.value))
            }
            (None, None) => (None, false),
        }
    }

    /// The epoch of a step that is on a line of its own: that of the last heading, or the one after the last summary.
    fn epoch_of(&mut self, step: Counter<u64>) -> Option<Counter<f64>> {
        let Some((last_epoch, last)) = self.named else {
            // A count of the whole run would be past the first epoch's share of it, at `Epoch 2/3`.
            if let (Some(Counter { value, total: Some(epochs) }), Some(steps)) =
                (self.current_epoch, step.total)
                && (step.value as f64 / steps as f64) < (value - 1.0) / epochs as f64
                && !self.may_resume
            {
                self.first_epoch.get_or_insert(1);
                self.named_scope = Some(Scope::Epoch);
            }
            return self.current_epoch;
        };
        if let Some(ended) = self.summarised
            && step.total.is_some()
            && step.value < last.div_ceil(2)
            && self.current_epoch.is_none_or(|current| current.value <= ended.value)
        {
            self.current_epoch = Some(Counter { value: ended.value + 1.0, ..ended });
            self.named_scope = Some(Scope::Epoch);
        }
        let current = self.current_epoch?;
        // Ranks that share a pipe repeat a step of the whole run, also after another rank's next heading.
        let repeated = last_epoch.filter(|earlier| {
            let share = step
                .total
                .zip(current.total)
                .map(|(steps, epochs)| last as f64 / steps as f64 * epochs as f64);
            let ended = earlier + 1.0 - self.first_epoch.unwrap_or(0) as f64;
            let fits_run = share.map_or(step.total != Some(last), |share| share <= ended + 0.1);
            step.value == last
                && fits_run
                && current.value <= earlier + 1.0
                && self.named_scope != Some(Scope::Epoch)
        });
        Some(Counter { value: repeated.unwrap_or(current.value), ..current })
    }

    fn read_bar(&mut self, bar: &Bar) -> Option<Reading> {
        let [label, values] = [bar.label, bar.values].map(|text| Line::read(text, self.wanted.as_ref()));
        let (Some(done), false) = (bar.done, label.names_evaluation()) else {
            return self.only_wanted(values.metrics);
        };
        // Lightning counts epochs from 0, and this is how its bar begins.
        if bar.style == Style::Rich || (label.words == ["training"] && bar.total.is_none() && done == 0) {
            self.first_epoch = Some(0);
            label.epoch?;
        } else if bar.style == Style::Keras {
            self.first_epoch = Some(1);
        }
        let is_named = label.epoch.is_some()
            || (!label.words.is_empty() && label.words.iter().all(|word| TRAINING_LABELS.contains(&&**word)));
        let is_posted = label.words.is_empty() && bar.total.is_some() && bar.total == self.posted_total;
        let is_sure = is_named || is_posted || has_loss(&label) || has_loss(&values);
        let metrics = [label.metrics, values.metrics].concat();
        if label.epoch.is_none() && label.words.iter().any(|word| word.starts_with("epoch")) {
            let count = Count { source: Source::Epochs, step: Some(done), total: bar.total };
            return Some(Reading { count: Some(count), metrics, ..Reading::default() });
        }
        // Rich's bar shows the number of the last epoch, and the others how many there are.
        let count_of = |last: u64| last.saturating_add((bar.style == Style::Rich).into());
        let epoch = label.epoch.map(|epoch| Counter { total: epoch.total.map(count_of), ..epoch });
        self.see_epoch(epoch);

        let state = match self.training {
            // A bar that has been replaced by the next epoch's draws itself once more.
            Some(state) if state.done == 0 && done > 1 && epoch.is_none() && self.is_last_state(bar) => {
                return None;
            }
            Some(state) if state.goes_on_to(done, bar.total) && !self.has_begun_again(state, bar) => {
                // A heading is on another pipe than its bar, and may arrive after the bar's first state.
                let is_unnamed = state.done == 0 && state.scope == Scope::Unknown && epoch.is_none();
                if is_unnamed && self.heading.is_some() {
                    BarState { done, epoch: self.heading.take(), scope: Scope::Epoch, ..state }
                } else {
                    carry_on(state, done, epoch)?
                }
            }
            // Lightning empties its bar before it gives it the next epoch's number.
            Some(state) if epoch.is_some() && epoch == state.epoch && done == 0 => return None,
            training => {
                self.training = training.map(|state| BarState { is_closed: state.is_over(), ..state });
                let candidate = self.candidate.take().filter(|state| state.goes_on_to(done, bar.total));
                let heading = self.heading.take();
                let epoch = epoch.or(candidate.map_or(heading, |state| state.epoch));
                let scope = match training {
                    _ if epoch.is_some() => Scope::Epoch,
                    None => Scope::Run,
                    Some(earlier) if earlier.total == bar.total && bar.style == Style::Tqdm => Scope::Unknown,
                    Some(earlier) if is_named && (earlier.is_over() || earlier.scope == Scope::Unknown) => {
                        Scope::Unknown
                    }
                    // An evaluation, most likely.
                    Some(_) => return self.only_wanted(metrics),
                };
                let state = BarState { done, before: done, total: bar.total, epoch, scope, is_closed: false };
                if !is_sure {
                    self.candidate = label.words.is_empty().then_some(state);
                    return self.only_wanted(metrics);
                }
                state
            }
        };
        if done > 0 {
            self.last_state = (done, bar.values.into());
        }
        let has_moved = self.training.replace(state).is_none_or(|before| before.done != state.done);
        let count = ((has_moved && done > 0) || state.scope != Scope::Unknown).then(|| self.count(state));
        Some(Reading { count, epoch: state.epoch.map(|epoch| epoch.value), metrics, ..Reading::default() })
    }

    fn is_last_state(&self, bar: &Bar) -> bool {
        let (done, values) = &self.last_state;
        bar.done >= Some(*done) && bar.values == values && !values.is_empty()
    }

    /// What counts of a bar that is not the training's. The `loss` in it is not the training loss.
    fn only_wanted(&self, mut metrics: Vec<(String, Option<String>)>) -> Option<Reading> {
        let wanted = &self.wanted.as_ref()?.name;
        metrics.retain(|(name, _)| name == wanted && loss_rank(name).is_none());
        Some(Reading { metrics, ..Reading::default() })
    }

    /// Keras shows no empty bar, so only a heading or a lower count parts one bar from the next.
    fn has_begun_again(&self, state: BarState, bar: &Bar) -> bool {
        let has_fallen = bar.done < Some(state.done);
        // tqdm draws its last state again as it closes, which may be after the next heading.
        let may_be_new = has_fallen || (state.is_over() && bar.style != Style::Tqdm);
        let is_next_epoch = self.heading.is_some() && state.scope != Scope::Run && may_be_new;
        let is_far_back = state.is_over() && bar.done.is_some_and(|done| done < state.before / 2);
        is_next_epoch || is_far_back || (bar.style == Style::Keras && has_fallen)
    }

    fn see_epoch(&mut self, epoch: Option<Counter<f64>>) {
        let Some(epoch) = epoch else { return };
        let is_first = self.last_epoch.replace(epoch.value).is_none();
        if epoch.value == 0.0 {
            self.first_epoch = Some(0);
        } else if epoch.value == 1.0 && is_first && !self.may_resume {
            self.first_epoch.get_or_insert(1);
        }
    }

    fn count(&mut self, state: BarState) -> Count {
        match (state.scope, state.epoch) {
            (Scope::Run, _) => Count { source: Source::Bar, step: Some(state.done), total: state.total },
            (Scope::Epoch, Some(epoch)) => {
                self.count_in_epoch(Source::Bar, Counter { value: state.done, total: state.total }, epoch)
            }
            _ => Count { source: Source::Bar, step: None, total: None },
        }
    }

    fn count_in_epoch(&mut self, source: Source, step: Counter<u64>, epoch: Counter<f64>) -> Count {
        self.epoch_size = self.epoch_size.max(step.total.unwrap_or(0));
        let size = step.total.map(|_| self.epoch_size);
        let earlier = self.first_epoch.and_then(|first| (epoch.value as u64).checked_sub(first));
        let before = if earlier == Some(0) { Some(0) } else { earlier.zip(size).map(product) };
        let total = before.and(epoch.total).zip(size).map(product);
        Count { source, step: before.map(|before| before.saturating_add(step.value)), total }
    }

    fn count_named(&mut self, step: Counter<u64>, line: &Line) -> Count {
        let step = Counter { total: step.total.or(line.total_steps), ..step };
        let epoch = line.epoch.or_else(|| self.epoch_of(step));
        let before = self.named.replace((epoch.map(|epoch| epoch.value), step.value));
        let Some(epoch) = epoch.filter(|epoch| epoch.value.fract() == 0.0) else {
            return Count { source: Source::Line, step: Some(step.value), total: step.total };
        };
        if let Some((Some(last_epoch), last)) = before
            && last_epoch < epoch.value
            && (self.named_scope.is_none() || step.value < last.div_ceil(2))
        {
            self.named_scope = Some(if step.value > last { Scope::Run } else { Scope::Epoch });
        }
        // A count of the whole run would be in this epoch's share of it.
        if let (Some(steps), Some(epochs)) = (step.total, epoch.total) {
            let epochs_done = step.value as f64 / steps as f64 * epochs as f64;
            if (epochs_done - epoch.value).abs() > 1.5 {
                self.named_scope.get_or_insert(Scope::Epoch);
            }
        }
        // A lone `Epoch 0` does not say that there will be another.
        let is_only_epoch = epoch.total.map_or(line.epoch.is_none(), |epochs| epochs == 1);
        let total = match self.named_scope {
            Some(Scope::Epoch) => return self.count_in_epoch(Source::Line, step, epoch),
            scope => step.total.filter(|_| scope == Some(Scope::Run) || is_only_epoch),
        };
        Count { source: Source::Line, step: Some(step.value), total }
    }
}

/// The next state of a training bar, unless it is one that has been passed.
fn carry_on(state: BarState, done: u64, epoch: Option<Counter<f64>>) -> Option<BarState> {
    let scope = match (state.epoch, epoch) {
        (Some(old), Some(new)) if new.value < old.value => return None,
        // A bar that goes on into another epoch is one of the whole run.
        (Some(old), Some(new))
            if new.value > old.value && (1..=done).contains(&state.done) && !state.is_over() =>
        {
            Scope::Run
        }
        (Some(old), Some(new)) if new.value > old.value => state.scope,
        // The last state was a stray one of an earlier bar.
        _ if (state.before.saturating_add(1)..state.done).contains(&done)
            && (state.is_over() || state.before == 0) =>
        {
            state.scope
        }
        _ if done < state.done => return None,
        (None, Some(_)) if done == 0 => Scope::Epoch,
        _ => state.scope,
    };
    let before = if done > state.done { state.done } else { state.before.min(done) };
    Some(BarState { done, before, epoch: epoch.or(state.epoch), scope, ..state })
}

fn has_loss(line: &Line) -> bool {
    line.metrics.iter().any(|(name, value)| value.is_some() && loss_rank(name).is_some())
}

fn product((one, other): (u64, u64)) -> u64 {
    one.saturating_mul(other)
}
