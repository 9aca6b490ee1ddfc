//! A spare's life before it has a place: it sets itself up, and waits.

use anyhow::Result;
use tokio::sync::watch;

use super::context::Context;
use super::coordination::Past;
use super::reporter::Reporter;
use super::{net, seat, setup};
use crate::protocol::{Report, Sample};

/// Returns the agent's exit code, unless the pod gets a place.
pub async fn stand_by(context: &Context, reporter: &Reporter) -> Result<u8> {
    let Context { settings, log, .. } = context;
    let is_set_up = watch::Sender::default();
    let config = net::Config {
        rendezvous: settings.orders.rendezvous.clone(),
        address: settings.own_address(),
        tls: None,
    };
    let channels = net::Channels {
        report: reporter.report.subscribe(),
        sample: reporter.sample.subscribe(),
        started: is_set_up.subscribe(),
        leader_address: watch::Sender::default(),
        polls: watch::Sender::default(),
        waits: watch::Sender::default(),
        joins: None,
        shells: None,
    };
    net::listen(&config, channels)?;
    if let Err(failure) = setup::set_up(context).await {
        reporter.publish(&Report { alone: true, ..Report::default().failed(failure) });
        return Ok(1);
    }
    is_set_up.send_replace(true);
    log.say("ready as a spare");
    let assignment = seat::await_assignment(settings).await;
    context.flush().await;
    seat::take(settings, assignment, Past::default(), Sample::default())
}
