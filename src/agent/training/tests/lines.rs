//! Steps and results that are read from printed lines.

use super::*;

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
fn settings_one_to_a_line_and_a_sentence_about_a_checkpoint_are_not_steps() {
    let mut replica = Replica::new();
    assert_eq!([replica.print("num_steps: 128"), replica.print("train_steps: 5000")], [NOTHING; 2]);
    assert_eq!(replica.print("Resumed from step 1200, val_loss 0.41"), "?/? val_loss=0.41");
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
