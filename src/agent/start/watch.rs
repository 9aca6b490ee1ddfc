//! What a start looks out for while its ranks run.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Start;
use crate::agent::clock::now;
use crate::agent::coordination::{Time, ToLeader};
use crate::agent::python::Package;

/// How often to look for kills for memory, and for an edit to the hang timeout.
const WATCH_PERIOD: Duration = Duration::from_secs(5);
const STEP_PERIOD: Duration = Duration::from_secs(1);
/// Spaces the updates of a large gang's members, which mostly say the same.
const UPDATE_PERIOD_PER_REPLICA: Duration = Duration::from_millis(20);

impl Start {
    /// Watches for hangs, for kills for memory and for sidecars, until the stop.
    pub(super) async fn watch_output(self: Rc<Self>) {
        self.last_output.send_replace(now());
        let (mut last_output, mut was_quiet) = (self.last_output.subscribe(), false);
        while !self.is_stopping() {
            self.oom_kills.borrow_mut().refresh();
            if self.context.settings.orders.work.awaits_sidecars {
                self.sidecar_ports.borrow_mut().observe();
            }
            if self.awaits_result.get() {
                self.last_output.send_replace(now());
            }
            let silence = now().saturating_sub(*last_output.borrow_and_update());
            let allowed = self.context.settings.policy().hang_timeout_seconds;
            let allowed = allowed.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
            let quiet = silence >= allowed;
            if std::mem::replace(&mut was_quiet, quiet) != quiet {
                self.tell(ToLeader::Quiet(quiet));
            }
            if quiet {
                timeout(WATCH_PERIOD, last_output.changed()).await.ok();
            } else {
                sleep(WATCH_PERIOD.min(allowed - silence)).await;
            }
        }
    }

    /// Tells the leader of the training's progress, and of a lack of it, until the stop.
    pub(super) async fn watch_steps(self: Rc<Self>) {
        let (settings, progress) = (&self.context.settings, &self.progress);
        let others = if settings.replica == 0 { 0 } else { settings.orders.rendezvous.replicas };
        let (mut update_time, mut was_stepping) = (Time::ZERO, false);
        loop {
            sleep(STEP_PERIOD).await;
            progress.catch_up(false).await;
            if self.is_stopping() {
                return;
            }
            // `warmth` shows that the leader knows of the steps.
            let is_unheard = settings.replica == 0 && progress.warmth.get().is_none();
            if is_unheard && !Package::of(settings).claimants().is_empty() {
                self.tell(ToLeader::Training);
            }
            self.look_for_contact().await;
            if now() >= update_time {
                self.report_progress();
                self.send_pulse();
                update_time = now() + UPDATE_PERIOD_PER_REPLICA * others;
            }
            let is_stepping = progress.stillness().is_some_and(|stillness| {
                let allowed = settings.policy().step_timeout_seconds;
                allowed.is_none_or(|seconds| stillness < Duration::from_secs(seconds.into()))
            });
            if std::mem::replace(&mut was_stepping, is_stepping) != is_stepping {
                self.tell(ToLeader::Stepping(is_stepping));
            }
        }
    }
}
