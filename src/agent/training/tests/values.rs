//! Which value a metric has, and when it has none.

use super::*;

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
    let (mut replica, mut file) = (Replica::new(), Named::default());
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
