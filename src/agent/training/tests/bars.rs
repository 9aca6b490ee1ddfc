//! Steps that are read from progress bars.

use super::*;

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
fn an_evaluations_bar_is_not_training_even_under_its_epochs_name() {
    let mut replica = Replica::new();
    replica.draw("Epoch 1/2 [Train]: ", 0, 50, "");
    assert_eq!(replica.draw("Epoch 1/2 [Train]: ", 50, 50, ", loss=2"), "50/100 loss=2");
    for done in [0, 5] {
        assert_eq!(replica.draw("Epoch 1/2 [Val]: ", done, 5, ", loss=9"), "50/100 loss=2");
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
