//! A spare's life before it has a place: it sets itself up, and waits.

use anyhow::Result;
use tokio::sync::{mpsc, watch};

use super::given::Assignments;
use super::settings::Settings;
use crate::agent::coordination::Input;
use crate::agent::gang::{Reporter, status};
use crate::agent::output::Log;
use crate::protocol::{Assignment, Report};

/// Returns the place that the pod is given, or none if its setup has failed.
pub async fn stand_by(
    settings: &Settings,
    log: &Log,
    reporter: &Reporter,
    inbox: &mut mpsc::UnboundedReceiver<Input>,
    assignments: &mut Assignments,
) -> Result<Option<Assignment>> {
    let is_set_up = watch::Sender::default();
    status::open(settings, reporter, is_set_up.subscribe(), |_| {})?;
    if let Some(Input::Described(Err(failure))) = inbox.recv().await {
        reporter.publish(&Report { alone: true, ..Report::default().failed(failure) });
        return Ok(None);
    }
    is_set_up.send_replace(true);
    log.say("ready as a spare");
    Ok(assignments.next().await)
}
