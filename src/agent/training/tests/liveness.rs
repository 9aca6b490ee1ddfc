//! What counts as progress, and how long the rest will take.

use super::*;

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
        assert_eq!(replica.tracker.is_finished(), is_finished);
    }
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
fn a_bar_that_begins_again_with_no_epoch_gives_no_step_but_is_no_hang() {
    let mut replica = Replica::new();
    assert_eq!(replica.draw("", 8, 8, ", loss=2"), "8/8 loss=2");
    replica.draw("", 0, 8, "");
    assert_eq!(replica.draw("", 1, 8, ", loss=1"), "?/? loss=1");
    replica.draw("", 2, 8, ", loss=1");
    assert_eq!(replica.tracker.stillness(replica.now), Some(Duration::ZERO));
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
    assert_eq!(replica.tracker.progress_time(), Some(replica.now));
}
