//! `muster status --ranks`: a row for each rank.

use crate::cli::output::{span, table, with_strong_header};
use crate::client::RankView;

pub fn draw(ranks: &[RankView]) -> String {
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
    let rows = ranks.iter().map(|RankView { process, location, .. }| {
        [
            or_dash(process.rank.map(|rank| rank.to_string())),
            process.replica.to_string(),
            format!("{:?}", process.state),
            or_dash(process.step.map(|step| step.to_string())),
            or_dash(process.silent_seconds.map(|seconds| span(seconds.cast_signed()) + " ago")),
            location.clone().unwrap_or_default(),
        ]
    });
    with_strong_header(table(["RANK", "REPLICA", "STATE", "STEP", "OUTPUT", "WHERE"], rows.collect()))
}
