//! When a loss counts as diverged.

use super::*;
use crate::agent::coordination::Loss::{self, *};

fn after(losses: &str) -> Loss {
    let mut replica = Replica::new();
    (1..)
        .zip(losses.split(' '))
        .for_each(|(step, loss)| drop(replica.print(&format!("step {step} loss {loss}"))));
    replica.tracker.loss()
}

#[test]
fn three_bad_values_in_a_row_hold_until_as_many_have_been_finite() {
    assert_eq!(after("1 nan inf"), NotFinite(Some(2)));
    assert_eq!(after("nan nan 1 nan nan 1"), Finite);
    assert_eq!(after("1 nan inf nan"), Diverged(Some(2)));
    assert_eq!(after("1 nan nan nan nan 1 2 3"), Diverged(Some(2)));
    assert_eq!(after("1 nan nan nan nan 1 2 3 4"), Finite);
}

#[test]
fn a_bar_that_is_drawn_again_counts_once() {
    let mut replica = Replica::new();
    (0..5).for_each(|_| drop(replica.draw("", 7, 100, ", loss=nan")));
    assert_eq!(replica.tracker.loss(), NotFinite(Some(7)));
}

#[test]
fn transformers_shows_a_diverged_loss_as_zero_with_no_gradient() {
    for (loss, gradient, expected) in
        [("0", "nan", Diverged(Some(10))), ("0", "0", Finite), ("2.5", "inf", Finite)]
    {
        let mut replica = Replica::new();
        for step in [10, 20, 30] {
            replica.draw("", step, 100, "");
            replica.print(&format!("{{'loss': '{loss}', 'grad_norm': '{gradient}', 'epoch': '0.{step}'}}"));
        }
        assert_eq!(replica.tracker.loss(), expected, "{loss} {gradient}");
    }
}
