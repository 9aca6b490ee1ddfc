//! Chooses a trial's values, as a pure function of the seed and the history. It knows nothing of Kubernetes.

mod axis;
mod parzen;

use fastrand::Rng;

pub use self::axis::Axis;
use self::parzen::Density;

/// Results that are needed before they guide the search.
pub const RANDOM_TRIALS: usize = 10;
const CANDIDATES: usize = 24;
/// The good trials are the best tenth, and at most this many.
const MAX_GOOD: usize = 25;
/// How often to draw again, when all that was drawn has been tried.
const REDRAWS: usize = 20;

/// A value on each axis.
pub type Point = Vec<f64>;

/// An earlier trial.
pub struct Tried {
    pub point: Point,
    /// Absent for one that is running or has given no result.
    pub standing: Option<Standing>,
}

/// How well a trial did.
#[derive(Clone, Copy)]
pub struct Standing {
    /// How many comparisons it was stopped short of: 0 if it ran to its end.
    pub shortfall: usize,
    pub loss: f64,
}

/// The indices, from the best standing to the worst. Equals keep their order.
pub fn ranked(standings: impl Iterator<Item = (usize, Standing)>) -> Vec<usize> {
    let mut all = Vec::from_iter(standings);
    all.sort_by(|(_, one), (_, other)| {
        one.shortfall.cmp(&other.shortfall).then(one.loss.total_cmp(&other.loss))
    });
    all.into_iter().map(|(index, _)| index).collect()
}

/// The number of combinations, if it is finite. A huge one saturates.
pub fn grid_size(axes: &[Axis]) -> Option<u64> {
    axes.iter().try_fold(1_u64, |size, axis| Some(size.saturating_mul(axis.levels()?)))
}

/// The last axis changes fastest.
pub fn grid(axes: &[Axis], mut index: u64) -> Point {
    let mut point = Vec::from_iter(axes.iter().rev().map(|axis| {
        let levels = axis.levels().unwrap_or(1);
        let level = index % levels;
        index /= levels;
        axis.level(level)
    }));
    point.reverse();
    point
}

/// A point that has not been tried, for as long as there is one.
pub fn random(axes: &[Axis], history: &[Tried], seed: u64) -> Point {
    let mut random = generator(seed, history);
    let mut draw = || Point::from_iter(axes.iter().map(|axis| axis.value(random.f64())));
    // When nearly all have been tried, draws may miss the rest. Of n + 1 grid points, n trials leave one.
    let in_order = (0..=history.len() as u64).map(|index| grid(axes, index));
    let untried =
        std::iter::repeat_with(&mut draw).take(REDRAWS).chain(in_order).find(|point| is_new(point, history));
    untried.unwrap_or_else(draw)
}

/// Multivariate TPE: of some points drawn near the good trials, the one that is least like the others.
///
/// A running trial counts as a poor one, which keeps the trials that run at once apart.
pub fn bayes(axes: &[Axis], history: &[Tried], seed: u64) -> Point {
    let mut ranked =
        ranked(history.iter().enumerate().filter_map(|(index, tried)| Some((index, tried.standing?))));
    if ranked.len() < RANDOM_TRIALS {
        return random(axes, history, seed);
    }
    ranked.truncate(ranked.len().div_ceil(10).min(MAX_GOOD));
    let others = (0..history.len()).filter(|index| !ranked.contains(index));
    let good = Density::of_good(axes, &Vec::from_iter(ranked.iter().map(|index| &history[*index].point)));
    let poor = Density::of_poor(axes, &Vec::from_iter(others.map(|index| &history[index].point)));

    let mut generator = generator(seed, history);
    let drawn = std::iter::repeat_with(|| good.draw(&mut generator)).take(CANDIDATES * REDRAWS);
    let candidates = drawn.filter(|point| is_new(point, history)).take(CANDIDATES);
    let scored = candidates.map(|point| (good.log_at(&point) - poor.log_at(&point), point));
    let best = scored.max_by(|one, other| one.0.total_cmp(&other.0));
    best.map_or_else(|| random(axes, history, seed), |(_, point)| point)
}

fn is_new(point: &Point, history: &[Tried]) -> bool {
    history.iter().all(|tried| tried.point != *point)
}

/// Each trial has a stream of its own, so that no state need be kept.
fn generator(seed: u64, history: &[Tried]) -> Rng {
    Rng::with_seed(Rng::with_seed(Rng::with_seed(seed).u64(..) ^ history.len() as u64).u64(..))
}
