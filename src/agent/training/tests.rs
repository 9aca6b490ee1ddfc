use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::named::{Named, Posts};
use super::reader::Reader;
use super::scanner::Scanner;
use super::tracker::Tracker;
use super::{Board, Reading, Source, Update};
use crate::protocol::{Metrics, Pattern, Point, Sample, Track};

/// One replica, on which a second passes with each write.
pub struct Replica {
    scanner: Scanner,
    tracker: Tracker,
    now: Duration,
}

impl Replica {
    pub fn new() -> Self {
        Self::with(Metrics::default(), false)
    }

    pub fn with(settings: Metrics, may_resume: bool) -> Self {
        let patterns = settings.patterns.iter().map(|given| (given.name.clone(), given.compile().unwrap()));
        let reader = Reader::new(None, may_resume).tracking(settings.track.name.clone());
        let scanner = Scanner::new(Some(reader), Arc::new(patterns.collect()));
        Self { scanner, tracker: Tracker::new(settings), now: Duration::from_secs(100) }
    }

    pub fn write(&mut self, stream: usize, text: &str) -> String {
        self.now += Duration::from_secs(1);
        for reading in self.scanner.scan(stream, text.as_bytes()) {
            self.tracker.take(reading, 0, self.now);
        }
        self.shown()
    }

    pub fn print(&mut self, line: &str) -> String {
        self.write(0, &format!("{line}\n"))
    }

    pub fn take(&mut self, reading: Reading, rank: u32) {
        self.tracker.take(reading, rank, self.now);
    }

    /// For how many seconds it would have made no progress, a minute from now.
    fn stillness_in_a_minute(&self) -> Option<u64> {
        self.tracker.stillness(self.now + Duration::from_secs(60)).map(|stillness| stillness.as_secs())
    }

    /// Draws one state of a bar of tqdm's.
    fn draw(&mut self, label: &str, done: u64, total: u64, values: &str) -> String {
        let percent = done * 100 / total;
        self.write(
            1,
            &format!("\r{label}{percent:3}%|█▎   | {done}/{total} [00:42<05:08,  2.86it/s{values}]"),
        )
    }

    pub fn sample(&self) -> Sample {
        self.tracker.sample(self.now)
    }

    /// Such as `3/10 loss=0.5`, with `?` for what is not known.
    fn shown(&self) -> String {
        let sample = self.sample();
        let [step, total] = [sample.step, sample.total_steps]
            .map(|count| count.map_or("?".into(), |count| count.to_string()));
        let metrics = sample.metrics.iter().map(|(name, value)| format!(" {name}={value}"));
        format!("{step}/{total}{}", String::from_iter(metrics))
    }
}

const NOTHING: &str = "?/?";

fn tracking(name: &str) -> Replica {
    let track = Track { name: Some(name.into()), ..Track::default() };
    Replica::with(Metrics { track, ..Metrics::default() }, false)
}

#[test]
fn a_value_that_cannot_be_read_withdraws_the_one_before_and_a_sentence_does_not() {
    for (line, expected) in [
        ("val_loss 0,5", ""),
        ("val_loss: broken", ""),
        ("val_loss=broken acc=0.5", ""),
        ("val_loss:", ""),
        ("step 2 | val_loss <missing> | lr 0.1", ""),
        ("val_loss: [0.1, 0.2]", ""),
        ("val_loss improved", "0.5"),
        ("val_loss 3/4", ""),
        ("val_loss 1,234.5", "1234.5"),
        ("val_loss 3100000000000000000000000000000000.0000", "3.1e33"),
        ("val_loss did not improve from 0.4", "0.5"),
        ("val_loss: improved over the last epoch", "0.5"),
        ("    val_loss = evaluate(model)", "0.5"),
        ("Computing val_loss...", "0.5"),
        ("monitor=val_loss, mode=min", "0.5"),
        ("wandb: val_loss █▅▃▂▁", "0.5"),
    ] {
        let mut replica = Replica::new();
        replica.print("val_loss 0.5");
        replica.print(line);
        assert_eq!(replica.sample().metrics["val_loss"], expected, "{line}");
    }
}

#[test]
fn a_malformed_line_of_the_file_withdraws_the_metrics_that_it_names() {
    let (mut replica, mut file) = (Replica::new(), Named::new(Source::File));
    for line in [r#"{"step": 1, "loss": 2, "acc": 0.5}"#, r#"{"step": 2, "loss": 1,5}"#] {
        replica.take(file.read_json(line).unwrap(), 0);
    }
    assert_eq!(replica.shown(), "1/? acc=0.5 loss=");
    assert!(file.read_json(r#"{"step": 3, "loss": 1"#).is_none() && file.read_json("{'loss': 1}").is_none());
}

#[test]
fn an_evaluations_result_is_its_mean() {
    for (line, expected) in [
        ("Test: [19/19] Acc@1: 90.000 ( 61.000)", "?/? Test_Acc@1=61.000"),
        ("Test:  [19/19]  loss: 1.2 (1.3)  acc: 90.0% (avg: 61.0%)", "?/? Test_acc=61.0 Test_loss=1.3"),
        ("val_loss 0.5 (nan)", "?/? val_loss=nan"),
        ("Test: loss 0.5 (3 runs), correct 98 (49%)", "?/? Test_correct=98 Test_loss=0.5"),
        ("step 7 loss 3.2 (3.4)", "7/? loss=3.2"),
    ] {
        assert_eq!(Replica::new().print(line), expected, "{line}");
    }
}

#[test]
fn the_metric_that_the_user_named_is_always_read() {
    for (name, output, expected) in [
        ("Score", "Score=-0.25", "-0.25"),
        ("reward", "reward=500", "500"),
        ("mAP", "mAP 0.4", "0.4"),
        ("ep_rew_mean", "|    ep_rew_mean | 500 |", "500"),
        ("score", "Final score is 0.9", "0.9"),
        ("r2", "{\"r2\": 0.9}", "0.9"),
        ("steps", "steps: 12", "12"),
        ("score", "The search has ended with a Score of: none, final Score: 3", "3"),
        ("a_very_long_metric", "a very long metric 3", "3"),
        ("mAP", "\rEvaluating: 100%|██| 4/4 [00:01<00:00, 2.86it/s, mAP=0.4]", "0.4"),
        ("acc", "train acc 0.9, val acc 0.7, best acc 0.8\ntest acc 0.6", "0.7"),
        ("reward", "mean reward 1\nreward 2\nmean reward 3", "2"),
    ] {
        let mut replica = tracking(name);
        replica.print(output);
        assert_eq!(replica.sample().metrics.get(name).map(String::as_str), Some(expected), "{output}");
    }
    assert_eq!(tracking("val_loss").print("eval_loss 0.3"), "?/? eval_loss=0.3");
}

/// The value by which a sweep would rank it.
fn result(replica: &Replica) -> String {
    let sample = replica.sample();
    sample.metrics[&sample.series.unwrap().name].clone()
}

#[test]
fn a_program_that_says_in_other_words_that_it_has_diverged_keeps_no_earlier_value() {
    let filler = "a_1 0.25 ".repeat(3000);
    for (name, last) in [
        ("val_loss", "Final val_loss nan"),
        ("val_loss", "ERROR val_loss: nan"),
        ("val_loss", "val_loss is nan"),
        ("val_loss", "Monitored metric val_loss = nan is not finite"),
        ("val_loss", "{'config': {'lr': 1}, 'val_loss': nan}"),
        ("val_loss", &format!("step 2 val_loss nan {filler}")),
        ("val_loss", &format!("step 2 {filler} val_loss nan")),
        ("score", "eval score nan"),
        ("loss", "Loss is nan, stopping training"),
        ("loss", "Final train loss: nan"),
    ] {
        let mut replica = if name == "loss" { Replica::new() } else { tracking(name) };
        replica.print(&format!("step 1 {name} 0.5"));
        replica.print(last);
        assert_eq!(result(&replica), "nan", "{last:.60}");
    }
}

#[test]
fn of_a_metric_that_training_and_evaluation_both_print_the_evaluations_is_tracked() {
    let mut replica = tracking("Acc@1");
    replica.print("Test: [19/19] Acc@1 0.1 (0.1)");
    for epoch in 0..2 {
        replica.print(&format!("Epoch: [{epoch}][10/10] Loss 1.0 (1.1) Acc@1 95.0 (70.0)"));
        replica.print(&format!("Test: [19/19] Acc@1 90.0 (6{epoch}.0)"));
    }
    replica.print("Epoch: [2][1/10] Loss 1.0 (1.1) Acc@1 95.0 (70.0)");
    let curve = replica.sample().series.unwrap().curve;
    assert_eq!(
        (&*result(&replica), Vec::from_iter(curve.iter().map(|point| &*point.1))),
        ("61.0", vec!["60", "61"])
    );
}

#[test]
fn a_pattern_with_text_after_its_value_reads_a_sign_and_an_exponent() {
    for (pattern, line, expected) in [
        (r"cost (\d+\.\d+),", "cost 1.0000e+30,", "1.0000e+30"),
        (r"([\d.]+) cost", "1.5e+30 cost", "1.5e+30"),
        (r"([\d.]+) cost", "is -0.5 cost", "-0.5"),
        (r"cost (\de-\d+),", "cost 1e-5,", "1e-5"),
    ] {
        let patterns = vec![Pattern { name: "a".into(), pattern: pattern.into() }];
        let mut replica = Replica::with(Metrics { patterns, ..Metrics::default() }, false);
        assert_eq!(replica.print(line), format!("?/? a={expected}"));
    }
}

#[test]
fn a_counter_that_can_no_longer_be_read_is_withdrawn_and_is_no_hang() {
    let mut replica = Replica::new();
    assert_eq!(replica.print("step:800 smpl:6K loss:0.5"), "800/? loss=0.5");
    for line in ["step:1K smpl:8K loss:0.5", "step:1.2K"] {
        assert_eq!((&*replica.print(line), replica.stillness_in_a_minute()), ("?/? loss=0.5", Some(60)));
    }
}

#[test]
fn a_loss_that_changes_is_progress_once_there_has_been_a_step() {
    let mut replica = Replica::new();
    let stillness = ["loss 3", "step 1 loss 2", "loss 1", "loss 1", "step 30ms"].map(|line| {
        replica.print(line);
        replica.stillness_in_a_minute()
    });
    assert_eq!(stillness, [None, Some(60), Some(60), Some(61), Some(62)]);
    assert_eq!(replica.shown(), "1/? loss=1");
}

#[test]
fn the_last_state_of_a_bar_that_has_been_replaced_stops_nothing() {
    for (heading, old_values, expected) in
        [(true, ", loss=2", "22/60 loss=1"), (true, ", loss=1.9", "22/60 loss=1"), (false, "", "?/? loss=1")]
    {
        let mut replica = Replica::new();
        let head = |replica: &mut Replica, line| heading.then(|| replica.print(line));
        head(&mut replica, "Epoch 1/3");
        for done in [0, 10, 17] {
            replica.draw("train: ", done, 20, ", loss=2");
        }
        head(&mut replica, "Epoch 2/3");
        for (done, values) in [(0, ""), (20, old_values), (1, ", loss=1.5"), (2, ", loss=1")] {
            replica.draw("train: ", done, 20, values);
        }
        assert_eq!((&*replica.shown(), replica.stillness_in_a_minute()), (expected, Some(60)));
    }
}

#[test]
fn a_heading_may_overtake_the_end_of_the_last_bar_or_fall_behind_the_start_of_its_own() {
    for place in 3..=6 {
        let mut replica = Replica::new();
        replica.print("Epoch 1/3");
        let states = [(0, ""), (10, "3"), (20, "3"), (20, "2"), (0, ""), (20, "2"), (1, "1")];
        for (index, (done, loss)) in states.into_iter().enumerate() {
            if index == place {
                replica.print("Epoch 2/3");
            }
            let values = if loss.is_empty() { String::new() } else { format!(", loss={loss}") };
            replica.draw("train: ", done, 20, &values);
        }
        let first = replica.sample().series.unwrap().curve[0].0;
        assert_eq!((&*replica.shown(), first), ("21/60 loss=1", 10), "{place}");
    }
}

#[test]
fn a_training_bar_of_another_length_or_with_no_empty_state_is_progress() {
    for (first, total) in [(0, 25), (1, 20)] {
        let mut replica = Replica::new();
        for done in [0, 10, 20] {
            replica.draw("train: ", done, 20, ", loss=2");
        }
        for done in [first, 2] {
            replica.draw("train: ", done, total, ", loss=1");
        }
        assert_eq!((&*replica.shown(), replica.stillness_in_a_minute()), ("?/? loss=1", Some(60)));
    }
}

#[test]
fn a_finished_count_is_neither_hung_nor_overdue() {
    for (steps, total, is_finished) in [
        (&[3, 4, 5][..], 5, true),
        (&[0, 1, 2], 3, true),
        (&[0, 10, 20], 30, true),
        (&[10, 20, 30], 35, true),
        (&[2, 3, 4], 5, false),
        (&[0, 10, 20], 31, false),
    ] {
        let mut replica = Replica::new();
        steps.iter().for_each(|step| drop(replica.print(&format!("step {step}/{total} loss 1"))));
        assert_eq!(replica.stillness_in_a_minute(), Some(if is_finished { 0 } else { 60 }), "{steps:?}");
        assert_eq!(replica.tracker.sample(replica.now + Duration::from_secs(600)).is_overdue, !is_finished);
    }
}

/// What each of a pipeline's two stages prints at a step.
fn stage_line(stage: u32, placeholder: &str, step: u64) -> String {
    let loss = if stage == 0 { placeholder.into() } else { (9 - step).to_string() };
    format!("step: {step} loss: {loss}")
}

#[test]
fn the_loss_of_a_pipeline_is_the_one_that_changes() {
    let assert_real = |sample: Sample| {
        let best = sample.series.and_then(|series| series.best);
        assert_eq!((&*sample.metrics["loss"], best), ("6", Some(Point(3, "6".into()))));
    };
    for (placeholder, order) in ["-1.0", "0.0000"].into_iter().flat_map(|it| [(it, [0, 1]), (it, [1, 0])]) {
        // As ranks of one pod, merged into one stream by torchrun, and as the last of many replicas.
        let (mut ranks, mut merged) = (Replica::new(), Replica::new());
        let (mut replicas, mut board, mut status) =
            ([Replica::new(), Replica::new()], Board::default(), Sample::default());
        for (step, stage) in (1..=3).flat_map(|step| order.map(|stage| (step, stage))) {
            let line = stage_line(stage, placeholder, step);
            Reader::default().read(&line).into_iter().for_each(|reading| ranks.take(reading, stage));
            merged.print(&line);
            let replica = &mut replicas[stage as usize];
            replica.print(&line);
            for index in stage * 20..(stage + 1) * 20 {
                board.post(
                    index,
                    Update { start: 0, source: replica.tracker.source(), sample: replica.sample() },
                );
                status = board.sample().after(&status);
            }
        }
        [ranks.sample(), merged.sample(), status].into_iter().for_each(assert_real);
    }
    let mut ranks = Replica::new();
    for (step, stage) in (1..=3).flat_map(|step| [(step, 0), (step, 1)]) {
        Reader::default()
            .read(&stage_line(stage, "0.001", step))
            .into_iter()
            .for_each(|it| ranks.take(it, stage));
    }
    assert_real(ranks.sample());
}

#[test]
fn a_real_loss_may_be_zero_or_minus_one() {
    for losses in [["0.0", "0.5", "0.0"], ["1", "0.5", "0"], ["-0.5", "-0.9", "-1.0"]] {
        let mut replica = Replica::new();
        for (step, loss) in (1..).zip(losses) {
            assert_eq!(replica.print(&format!("step {step} loss {loss}")), format!("{step}/? loss={loss}"));
        }
    }
}

#[test]
fn an_evaluations_loss_is_not_the_trainings_whichever_step_it_names() {
    for (line, expected) in [
        ("validate step: 30  loss: 9.9", "?/? validate_loss=9.9"),
        ("Completed eval after train step 30, loss=9.9", "?/? eval_loss=9.9"),
        ("Evaluation after training: loss 9.9", "?/? Evaluation_loss=9.9"),
        ("step 30 loss 9.9 (validation)", "?/? validation_loss=9.9"),
        (r#"{"step": 30, "loss": 9.9, "split": "val"}"#, "?/? val_loss=9.9"),
        ("step 30 loss 9.9 on validation set", "?/? validation_loss=9.9"),
        ("step 3 loss 1\nRunning validation...\nLoss: 9.9", "3/? loss=1 validation_Loss=9.9"),
        ("step 3 loss 1\nRunning validation...\nstep 4 loss 2\nloss 3", "4/? loss=3"),
        ("val_step=30 loss=9.9", "?/? val_loss=9.9"),
        ("Epoch(val) [3][10/20]  loss: 9.9", "?/? val_loss=9.9"),
        ("val loss 9.9 | train step 30 loss 2", "30/? loss=2 val_loss=9.9"),
    ] {
        assert_eq!(Replica::new().print(line), expected, "{line}");
    }
}

#[test]
fn a_step_on_a_line_of_its_own_belongs_to_the_epoch_around_it() {
    for (lines, expected) in [
        ("Epoch 1/3;Step 5/20;Step 20/20;Epoch 2/3;Step 5/20", "25/60"),
        ("Epoch 0/3;Step 5/20;Step 15/20;Epoch 1/3;Step 5/20", "25/60"),
        ("Step 5/20;Step 20/20;Epoch 1/3 loss 1;Step 5/20", "25/60 loss=1"),
        ("Epoch 1/3;Step 5/60;Step 20/60;Epoch 2/3;Step 20/60;Step 25/60", "25/60"),
        ("Step 5/60;Step 20/60;Epoch 1/3 loss 1;Step 25/60", "25/60 loss=1"),
        ("Epoch 2/3;Step 5/20 loss 1", "25/60 loss=1"),
        ("Epoch 2/3;Step 21/60 loss 1", "21/? loss=1"),
        ("Starting epoch 1/3;Step 5/20;Step 20/20;Starting epoch 2/3;Step 5/20", "25/60"),
        ("Epoch 1/3;Step 100/150 loss 1;Epoch 2/3;Step 100/150 loss 1", "250/450 loss=1"),
        ("Epoch 1/3;Step 50/150 loss 1;Epoch 2/3;Step 50/150;Epoch 3/3;Step 50/150", "350/450 loss=1"),
        ("Epoch 0;Step 5/60;Step 25/60", "25/60"),
    ] {
        assert_eq!(Replica::new().print(&lines.replace(';', "\n")), expected, "{lines}");
    }
}

#[test]
fn the_formats_of_mmengine_timm_nemo_and_verl_are_read() {
    for (line, expected) in [
        (
            "01/02 03:04:05 - mmengine - INFO - Epoch(train) [3][ 50/170]  eta: 0:10:00  loss: 0.5",
            "390/? loss=0.5",
        ),
        ("Iter(train) [  50/1000]  loss: 0.5", "50/1000 loss=0.5"),
        ("Train: 2 [  50/170 ( 29%)]  Loss: 3.21 (3.45)  Time: 0.512s", "390/? Loss=3.21"),
    ] {
        assert_eq!(Replica::new().print(line), expected, "{line}");
    }
    let wide = String::from_iter((0..250).map(|index| format!(" - actor/entropy_{index}:0.12345")));
    for (line, name) in [
        ("global_step: 5 | reduced_train_loss: 0.5".into(), "reduced_train_loss"),
        (format!("step:5{wide} - actor/loss:0.5"), "actor/loss"),
    ] {
        let mut replica = tracking("reward");
        replica.print(&line);
        let sample = replica.sample();
        assert_eq!((sample.step, sample.loss()), (Some(5), Some((&name.into(), &"0.5".into()))));
    }
}

#[test]
fn an_evaluations_bar_is_not_training_even_under_its_epochs_name() {
    let mut replica = Replica::new();
    replica.draw("Epoch 1/2 [Train]: ", 0, 50, "");
    assert_eq!(replica.draw("Epoch 1/2 [Train]: ", 50, 50, ", loss=2"), "50/100 loss=2");
    for done in [0, 5] {
        assert_eq!(replica.draw("Epoch 1/2 [Val]: ", done, 5, ", loss=9"), "50/100 loss=2");
    }
}

#[test]
fn settings_one_to_a_line_and_a_sentence_about_a_checkpoint_are_not_steps() {
    let mut replica = Replica::new();
    assert_eq!([replica.print("num_steps: 128"), replica.print("train_steps: 5000")], [NOTHING; 2]);
    assert_eq!(replica.print("Resumed from step 1200, val_loss 0.41"), "?/? val_loss=0.41");
}

#[test]
fn a_bar_that_moves_between_rare_lines_keeps_the_training_alive() {
    for (printed, expected) in [(20, "21/? loss=1"), (7, "7/? loss=1")] {
        let mut replica = Replica::new();
        replica.print(&format!("step {printed} loss 1"));
        let shown = [20, 21].map(|done| replica.write(1, &format!("\rtrain: {done}it [00:42,  2.86it/s]\r")));
        assert_eq!((&*shown[1], replica.tracker.stillness(replica.now)), (expected, Some(Duration::ZERO)));
    }
}

#[test]
fn batches_within_an_epoch_are_steps_and_samples_only_show_that_it_is_alive() {
    for (format, expected) in [
        ("Epoch: [E][ B/400]\tLoss 6.9", "420/? Loss=6.9"),
        ("Epoch: [E]  [  B/400]  loss: 6.9", "420/? loss=6.9"),
        ("| epoch E | B/ 400 batches | loss 6.9", "420/? loss=6.9"),
        ("Train Epoch: E [B/60000 (1%)]\tLoss: 0.B", "1/? Loss=0.20"),
    ] {
        let mut replica = Replica::new();
        for (epoch, batch) in [("0", "399"), ("1", "10"), ("1", "20")] {
            replica.print(
                &format
                    .replace("E]", &format!("{epoch}]"))
                    .replace("E ", &format!("{epoch} "))
                    .replace('B', batch),
            );
        }
        assert_eq!(
            (&*replica.shown(), replica.tracker.stillness(replica.now)),
            (expected, Some(Duration::ZERO))
        );
    }
}

#[test]
fn ignites_trainer_is_read_and_its_evaluator_is_not() {
    let mut replica = Replica::new();
    let mut draw = |state: &str| replica.write(1, &format!("\r{state} [00:00<00:01]"));
    draw("[1/20]   5%|▌ ");
    draw("Epoch [1/10]: [1/20]   5%|▌ , loss=0.6");
    assert_eq!(draw("Epoch [1/10]: [19/20]  95%|██, loss=0.5"), "19/200 loss=0.5");
    draw("[1/7]  14%|▌ ");
    assert_eq!(draw("Iteration: [6/7]  86%|██, loss=3.3"), "19/200 loss=0.5");
    assert_eq!(draw("Epoch [2/10]: [1/20]   5%|▌ , loss=0.4"), "21/200 loss=0.4");
}

#[test]
fn an_epochs_summary_does_not_make_a_bare_bar_the_whole_run_in_whichever_order_they_arrive() {
    for place in 2..=4 {
        let mut replica = Replica::new();
        for (index, (done, total)) in
            [(0, 7), (3, 7), (7, 7), (0, 20), (5, 20), (20, 20)].into_iter().enumerate()
        {
            if index == place {
                replica.print("Epoch 3/10, loss: 0.5");
            }
            replica.draw("", done, total, "");
        }
        assert_eq!(replica.shown(), "3/10 loss=0.5");
    }
}

#[test]
fn a_training_bar_that_begins_again_has_no_step() {
    let mut replica = Replica::new();
    for epoch in 1..=3 {
        for (done, values) in [(0, ""), (0, ", loss=0.5"), (3, ", loss=0.5"), (20, ", loss=0.5")] {
            replica.draw("Training: ", done, 20, values);
        }
        replica.write(1, "\n");
        replica.print(&format!("Epoch {epoch}/10 done"));
    }
    assert_eq!(replica.shown(), "?/? loss=0.5");
    let shown_earlier = Sample { step: Some(3), total_steps: Some(20), ..Sample::default() };
    assert_eq!(replica.sample().after(&shown_earlier).step, None);
}

#[test]
fn a_line_of_results_is_read_whatever_its_spelling() {
    for (line, expected) in [
        ("step 40 | loss 3.21", "40/? loss=3.21"),
        ("epoch 3/10 loss=0.4", "3/10 loss=0.4"),
        ("iter 7: loss 2.9, time 30.1ms, mfu 1.5%", "7/? loss=2.9 mfu=1.5"),
        ("step 250: train loss 1.9, val loss 2.0", "250/? train_loss=1.9 val_loss=2.0"),
        ("val_loss=0.4", "?/? val_loss=0.4"),
        (r#"{"global_step": 12, "total_steps": 90, "train/loss": NaN}"#, "12/90 train/loss=NaN"),
        (
            "2026-01-02 03:04:05,678 \x1b[32mINFO\x1b[0m [rank 0] Step  1,200/10,000 | Loss: 1.5",
            "1200/10000 Loss=1.5",
        ),
        (
            " [2026-01-02 03:04:05] iteration      100/  500000 | elapsed time per iteration (ms): 81.2 | \
             learning rate: 1.000000E-04 | lm loss: 6.123456E+00 | number of skipped iterations:   0 |",
            "100/500000 learning_rate=1.000000E-04 lm_loss=6.123456E+00",
        ),
        ("Train Epoch: 2 [640/60000 (1%)]\tLoss: 0.25", "2/? Loss=0.25"),
        ("Test set: Average loss: 0.04, Accuracy: 9862/10000 (99%)", "?/? Test_Average_loss=0.04"),
        (
            "| end of epoch   3 | time: 30.5s | valid loss  5.2 | valid ppl 181.3",
            "3/? valid_loss=5.2 valid_ppl=181.3",
        ),
        ("Validation step 9 loss 0.7 acc 0.8", "?/? Validation_acc=0.8 Validation_loss=0.7"),
        (
            "step 5 loss 0.5 best_epoch 2 train_loss_epoch 1.0",
            "5/? best_epoch=2 loss=0.5 train_loss_epoch=1.0",
        ),
    ] {
        assert_eq!(Replica::new().print(line), expected, "{line}");
    }
}

#[test]
fn settings_and_sentences_are_not_results() {
    let mut replica = Replica::new();
    for line in [
        "lr=0.1 batch_size=32 epochs=10 grad_acc=4 loss_scale=65536.0",
        "Namespace(step=5, kl_loss=0.5, lr=0.1)",
        "  Total optimization steps = 1,000",
        "Step 1/3: loading the data",
        "Step 2/3: building the model",
        "Resuming from step 500",
        "Saving a checkpoint at step 600",
        "`Trainer.fit` stopped: `max_epochs=2` reached.",
        "  File \"train.py\", line 12, in loss",
        "step: 1",
    ] {
        assert_eq!(replica.print(line), NOTHING, "{line}");
    }
}

#[test]
fn a_counter_with_no_result_counts_once_it_has_moved() {
    let mut replica = Replica::new();
    assert_eq!(
        ["step 1/9 kl 0.5", "step 2/9 kl 0.4"].map(|line| replica.print(line)),
        [NOTHING, "2/9 kl=0.4"]
    );
}

#[test]
fn steps_that_begin_again_with_each_epoch_add_up() {
    let mut replica = Replica::new();
    let mut print = |epoch, step| replica.print(&format!("Epoch [{epoch}/2], Step [{step}/600], Loss: 1"));
    assert_eq!([print(1, 600), print(2, 100)], ["600/? Loss=1", "700/1200 Loss=1"]);

    let mut replica = Replica::new();
    let mut print = |epoch, step| replica.print(&format!("epoch {epoch} step {step}/900 loss 1"));
    assert_eq!([print(1, 300), print(2, 400)], ["300/? loss=1", "400/900 loss=1"]);
}

#[test]
fn bars_of_other_work_are_not_steps() {
    let mut replica = Replica::new();
    for label in ["", "Loading checkpoint shards: ", "Generating train split: ", "Map: ", "Training data: "] {
        assert_eq!([1, 4].map(|done| replica.draw(label, done, 4, "")), [NOTHING; 2], "{label}");
    }
    assert_eq!(replica.draw("Evaluating: ", 1, 4, ", loss=0.5"), NOTHING);
    assert_eq!(replica.write(1, "\rtrain:  25%|██  | 100/400 [00:01<00:03, 99.0B/s]"), NOTHING);
    assert_eq!(replica.write(1, "\rtrain.bin:  25%|██  | 1.10G/4.40G [00:01<00:03, 1.1GB/s]"), NOTHING);
}

#[test]
fn a_bare_bar_counts_from_its_first_loss_and_a_bar_within_it_never_does() {
    let mut replica = Replica::new();
    assert_eq!(replica.draw("", 10, 100, ""), NOTHING);
    assert_eq!(replica.print("{'loss': '2.632', 'epoch': '1'}"), "10/100 loss=2.632");
    assert_eq!([0, 7].map(|done| replica.draw("", done, 8, "")), ["10/100 loss=2.632"; 2]);
    replica.print("{'eval_loss': '2.7', 'epoch': '1'}");
    assert_eq!(replica.draw("", 11, 100, ""), "11/100 eval_loss=2.7 loss=2.632");

    assert_eq!(
        Replica::new().write(1, "\r120it [00:42,  2.86it/s, lr=0.1, loss=0.57]\r"),
        "120/? loss=0.57 lr=0.1"
    );
}

#[test]
fn a_bar_that_begins_again_with_no_epoch_gives_no_step_but_is_no_hang() {
    let mut replica = Replica::new();
    assert_eq!(replica.draw("", 8, 8, ", loss=2"), "8/8 loss=2");
    replica.draw("", 0, 8, "");
    assert_eq!(replica.draw("", 1, 8, ", loss=1"), "?/? loss=1");
    replica.draw("", 2, 8, ", loss=1");
    assert_eq!(replica.tracker.stillness(replica.now), Some(Duration::ZERO));
}

#[test]
fn lightnings_epochs_add_up_also_after_a_resume() {
    let mut replica = Replica::with(Metrics::default(), true);
    replica.draw("Sanity Checking DataLoader 0: ", 2, 2, "");
    assert_eq!(replica.write(1, "\rTraining: |          | 0/? [00:00<?, ?it/s]"), NOTHING);
    assert_eq!(replica.draw("Epoch 2: ", 8, 8, ", v_num=0, train_loss=0.5"), "24/? train_loss=0.5");
    assert_eq!(replica.draw("Validation DataLoader 0: ", 1, 2, ""), "24/? train_loss=0.5");
    assert_eq!(replica.draw("Epoch 2: ", 0, 8, ", train_loss=0.5"), "24/? train_loss=0.5");
    replica.draw("Epoch 3: ", 0, 8, ", train_loss=0.5");
    assert_eq!(replica.draw("Epoch 3: ", 1, 8, ", train_loss=0.4"), "25/? train_loss=0.4");

    let rich = "\r\x1b[2KEpoch 1/2  ━━━━━━╺━━━━ 3/8 0:00:02 • -:--:-- 3.72it/s v_num: 1.000  \n     train_loss: 0.014\n";
    assert_eq!(Replica::new().write(0, rich), "11/24 train_loss=0.014");
}

#[test]
fn an_epochs_bar_gives_no_step_while_the_first_epochs_number_is_unknown() {
    assert_eq!(Replica::new().draw("Epoch 1/5: ", 3, 8, ", loss=1"), "3/40 loss=1");
    assert_eq!(Replica::with(Metrics::default(), true).draw("Epoch 3/5: ", 3, 8, ", loss=1"), "?/? loss=1");
}

#[test]
fn one_bar_over_many_epochs_is_not_multiplied() {
    let mut replica = Replica::new();
    replica.draw("Epoch 0: ", 50, 100, ", loss=1");
    assert_eq!(replica.draw("Epoch 1: ", 51, 100, ", loss=1"), "51/100 loss=1");

    let mut replica = Replica::new();
    replica.draw("", 0, 100, "");
    replica.print("Epoch 1/2");
    replica.draw("", 50, 100, ", loss=1");
    replica.print("Epoch 2/2");
    assert_eq!(replica.draw("", 51, 100, ", loss=1"), "51/100 loss=1");
}

#[test]
fn a_keras_fit_counts_and_its_evaluation_does_not() {
    let state = |count, values| {
        format!("\x08\x08\r\x1b[1m{count}\x1b[0m \x1b[32m━━━\x1b[0m 12s 15ms/step - {values}\r")
    };
    let mut replica = Replica::new();
    replica.print("Epoch 1/2");
    assert_eq!(replica.write(0, &state("  9/10", "loss: 0.9")), "9/20 loss=0.9");
    replica.write(0, &state("10/10", "loss: 0.8"));
    replica.print("Epoch 2/2");
    assert_eq!(replica.write(0, &state(" 1/10", "loss: 0.7")), "11/20 loss=0.7");
    replica.write(0, &state("10/10", "loss: 0.6"));
    assert_eq!(
        replica.write(0, &state("10/10", "loss: 0.5 - val_loss: 0.55")),
        "20/20 loss=0.5 val_loss=0.55"
    );
    for count in ["1/4", "4/4", " 1/10", "10/10"] {
        assert_eq!(replica.write(0, &state(count, "loss: 9.0")), "20/20 loss=0.5 val_loss=0.55", "{count}");
    }
}

#[test]
fn lines_take_the_total_of_a_bar_that_agrees_with_them() {
    let mut replica = Replica::new();
    replica.draw("", 10, 100, "");
    assert_eq!(replica.print("step 10 loss 2"), "10/100 loss=2");
    assert_eq!(replica.draw("", 12, 100, ""), "12/100 loss=2");

    let mut resumed = Replica::new();
    resumed.draw("", 10, 50, "");
    assert_eq!([resumed.print("step 60 loss 2"), resumed.draw("", 11, 50, "")], ["60/? loss=2"; 2]);
}

#[test]
fn the_estimate_leaves_out_the_jump_to_a_checkpoint() {
    let mut replica = Replica::new();
    for done in [0, 300, 600] {
        replica.draw("Steps: ", done, 1000, "");
    }
    assert_eq!(replica.sample().remaining_seconds, None);
    for done in [602, 604, 606, 608] {
        replica.draw("Steps: ", done, 1000, ", loss=1");
    }
    assert_eq!(replica.sample().remaining_seconds, Some(196));

    assert!(!replica.tracker.sample(replica.now + Duration::from_secs(119)).is_overdue);
    assert!(replica.tracker.sample(replica.now + Duration::from_secs(120)).is_overdue);
}

#[test]
fn patterns_win_over_the_formats_and_the_file_over_both() {
    let pattern = |name: &str, pattern: &str| Pattern { name: name.into(), pattern: pattern.into() };
    let patterns = vec![pattern("step", r"#(\d+)"), pattern("loss", r"cost (\S+)")];
    let mut replica = Replica::with(Metrics { patterns, total_steps: Some(50), ..Metrics::default() }, false);
    assert_eq!(replica.print("#7 cost 0.5"), "7/50 loss=0.5");
    assert_eq!(replica.print("step 9 loss 3"), "7/50 loss=0.5");

    let mut file = Named::new(Source::File);
    let line = r#"{"step": 8.0, "loss": NaN, "top 5": 0.9, "note": "text", "nested": {"a": 1}}"#;
    replica.tracker.take(file.read_json(line).unwrap(), 0, replica.now);
    assert_eq!(replica.print("#9 cost 0.1"), "8/50 loss=NaN top_5=0.9");
}

#[test]
fn the_tracked_metric_keeps_its_best_and_its_value_at_given_steps_among_any_number_of_others() {
    let track = Track { name: Some("val_acc".into()), maximize: true, steps: vec![2, 3, 99] };
    let mut replica = Replica::with(Metrics { track, ..Metrics::default() }, false);
    replica.print(&String::from_iter((0..40).map(|index| format!("a{index}_loss 1 "))));
    for (step, value) in [(1, 0.1), (2, 0.7), (4, 0.5), (5, 0.6)] {
        replica.print(&format!("step {step} val_acc {value}"));
    }
    let sample = replica.sample();
    assert_eq!((sample.metrics.len(), &*sample.metrics["val_acc"]), (Sample::MAX_METRICS, "0.6"));
    let series = sample.series.unwrap();
    assert_eq!(series.best, Some(Point(2, "0.7".into())));
    assert_eq!(series.at_steps, [(2, "0.7".into()), (3, "0.5".into())].into());
}

#[test]
fn the_last_post_gives_the_step_at_which_the_training_really_ended() {
    let ended_at = |epoch: f64| {
        let (mut replica, mut posts) = (Replica::new(), Posts::default());
        let running = json!({"current_step": 100, "total_steps": 300, "current_epoch": 1.0, "loss": 2});
        for (percent, metrics) in [(33, running), (100, json!({"epoch": epoch, "loss": 1}))] {
            let metric = |(name, value): (&String, &Value)| json!({"name": name, "value": value.to_string()});
            let metrics = Vec::from_iter(metrics.as_object().unwrap().iter().map(metric));
            let post = json!({"trainerStatus": {"progressPercentage": percent, "metrics": metrics}});
            replica.tracker.take(posts.read(post.to_string().as_bytes()).unwrap(), 0, replica.now);
        }
        replica.shown()
    };
    assert_eq!([3.0, 1.2].map(ended_at), ["300/300 loss=1", "120/300 loss=1"]);
}

#[test]
fn the_rest_of_a_line_whose_start_was_skipped_is_not_read() {
    let mut replica = Replica::new();
    replica.print("step 1 loss 2");
    replica.scanner.skip(0, b"step 2 val_");
    assert_eq!(replica.print("loss 9"), "1/? loss=2");
    replica.scanner.skip(0, b"step 3 loss 8\n");
    assert_eq!(replica.print("step 4 loss 1"), "4/? loss=1");
}

#[test]
fn the_gangs_step_is_that_of_the_replica_which_knows_it_best() {
    let update = |start, line: &str| {
        let mut replica = Replica::new();
        replica.print(line);
        Update { start, source: replica.tracker.source(), sample: replica.sample() }
    };
    let mut board = Board::default();
    (0..100).for_each(|replica| board.post(replica, update(0, "epoch 1 val_loss 3")));
    board.post(100, update(0, "iteration 70/90 loss 2"));
    assert_eq!(json!(board.sample().metrics), json!({"loss": "2", "val_loss": "3"}));
    assert_eq!(board.sample().step, Some(70));

    board.post(100, update(1, "iteration 51/90 loss 2.5"));
    board.post(100, update(0, "iteration 71/90 loss 1"));
    assert_eq!((board.sample().step, &*board.sample().metrics["val_loss"]), (Some(51), "3"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_output_panics_or_gives_a_sample_out_of_bounds(
        words in prop::collection::vec(prop::sample::select(vec![
            "step", "Epoch", "loss", "val", "train", "nan", "-", "+", " ", " ", "/", ":", ",", ".", "e", "0", "1", "7",
            "18446744073709551615", "1e999", "%|", "|", " [00:01<00:01, 1it/s", "]", "━", " 0:00:01 • ", "it/s",
            "/step", "\n", "\r", "é", "\x1b[", "(", "tensor",
        ]), 0..200),
    ) {
        let mut replica = Replica::new();
        words.chunks(20).for_each(|chunk| drop(replica.write(0, &chunk.concat())));
        let sample = replica.sample();
        let bounded = sample.clone().bounded();
        prop_assert_eq!((bounded.step, bounded.metrics, bounded.series), (sample.step, sample.metrics, sample.series));
    }
}
