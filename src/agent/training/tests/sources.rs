//! How lines, patterns, posts, the file and the replicas combine.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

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
fn a_bare_bar_of_the_posted_total_counts_before_any_loss_and_shows_an_early_end() {
    let (mut replica, mut posts) = (Replica::new(), Posts::default());
    let post = |percent: u8| {
        let metrics = if percent == 0 { json!([{"name": "total_steps", "value": "300"}]) } else { json!([]) };
        json!({"trainerStatus": {"progressPercentage": percent, "metrics": metrics}}).to_string()
    };
    replica.take(posts.read(post(0).as_bytes(), false).unwrap(), 0);
    replica.scanner.reader.as_mut().unwrap().posted_total = posts.total();
    assert_eq!([replica.draw("", 3, 40, ""), replica.draw("", 7, 300, "")], ["?/?", "7/300"]);
    replica.take(posts.read(post(100).as_bytes(), true).unwrap(), 0);
    assert_eq!(replica.shown(), "7/300");
    posts.read(post(0).as_bytes(), false);
    assert_eq!(posts.read(post(100).as_bytes(), false).unwrap().count.unwrap().step, Some(300));
}

#[test]
fn patterns_win_over_the_formats_and_the_file_over_both() {
    let pattern = |name: &str, pattern: &str| Pattern { name: name.into(), pattern: pattern.into() };
    let patterns = vec![pattern("step", r"#(\d+)"), pattern("loss", r"cost (\S+)")];
    let mut replica = Replica::with(Metrics { patterns, total_steps: Some(50), ..Metrics::default() }, false);
    assert_eq!(replica.print("#7 cost 0.5"), "7/50 loss=0.5");
    assert_eq!(replica.print("step 9 loss 3"), "7/50 loss=0.5");

    let mut file = Named::default();
    let line = r#"{"step": 8.0, "loss": NaN, "top 5": 0.9, "note": "text", "nested": {"a": 1}}"#;
    replica.tracker.take(file.read_json(line).unwrap(), 0, replica.now);
    assert_eq!(replica.print("#9 cost 0.1"), "8/50 loss=NaN top_5=0.9");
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
            replica.tracker.take(posts.read(post.to_string().as_bytes(), false).unwrap(), 0, replica.now);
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
