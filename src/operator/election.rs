//! Leader election on a Lease. Every write carries a `resourceVersion`, and only local clocks are compared.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// How long a standby must see the Lease unchanged before it takes over.
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader goes on without a renewal. The rest of [`DURATION`] lets its last requests land.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const REQUEST_DEADLINE: Duration = Duration::from_secs(3);

pub struct Election {
    api: kube::Api<Lease>,
    name: String,
    identity: String,
    /// The Lease as last read or written, and when that version was first seen.
    seen: Option<(Lease, Instant)>,
}

impl Election {
    pub fn new(client: kube::Client, name: &str) -> Self {
        // A restarted container keeps its pod's name, and may take its own Lease back at once. A host's name
        // would not do: two operators can share it, and both would lead.
        let identity =
            std::env::var("POD_NAME").unwrap_or_else(|_| format!("muster-{:x}", fastrand::u64(..)));
        Self { api: kube::Api::default_namespaced(client), name: name.into(), identity, seen: None }
    }

    /// Returns when this operator leads. `on_answer` is called whenever the API server has answered.
    pub async fn acquire(&mut self, on_answer: impl Fn()) {
        loop {
            match self.claim().await {
                Ok(true) => return tracing::info!(identity = self.identity, "leading"),
                Ok(false) => on_answer(),
                Err(error) => {
                    tracing::warn!(%error, "cannot read or take the lease");
                    sleep(RENEW_INTERVAL).await;
                }
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Returns when this operator must stop acting, whether or not it can tell who else leads.
    pub async fn keep(&mut self) {
        let mut renewed = Instant::now();
        loop {
            let renewal = async {
                sleep(RENEW_INTERVAL).await;
                // The time counts from before the request, which is no later than a standby can have seen it.
                (Instant::now(), self.claim().await)
            };
            match timeout_at(renewed + RENEW_DEADLINE, renewal).await {
                Ok((asked, Ok(true))) => renewed = asked,
                Ok((_, Err(error))) => tracing::warn!(%error, "cannot renew the lease"),
                Ok((_, Ok(false))) | Err(_) => return tracing::warn!("no longer leading"),
            }
        }
    }

    /// Lets a standby take over without waiting. If this fails, it waits.
    pub async fn resign(self) {
        let release = async {
            loop {
                let mut lease = self.api.get(&self.name).await.ok()?;
                lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.identity)?;
                match self.api.replace(&self.name, &PostParams::default(), &lease).await {
                    // The last renewal was still on its way.
                    Err(kube::Error::Api(status)) if status.is_conflict() => {}
                    result => return result.ok(),
                }
            }
        };
        let _ = timeout(REQUEST_DEADLINE, release).await;
    }

    /// Takes or renews the Lease, unless another operator holds it.
    async fn claim(&mut self) -> anyhow::Result<bool> {
        let found = timeout(REQUEST_DEADLINE, self.api.get_opt(&self.name)).await??;
        let mut lease = found.clone().unwrap_or_default();
        self.seen.take_if(|(seen, _)| *seen != lease);
        let (_, since) = self.seen.get_or_insert_with(|| (lease.clone(), Instant::now()));
        let before = lease.spec.take().unwrap_or_default();
        let rival =
            before.holder_identity.clone().filter(|holder| !["", &self.identity].contains(&&**holder));
        let Some(spec) = claimed(before, &self.identity, since.elapsed()) else { return Ok(false) };
        lease.metadata.name = Some(self.name.clone());
        lease.spec = Some(spec);
        let params = PostParams::default();
        match found {
            Some(_) => timeout(REQUEST_DEADLINE, self.api.replace(&self.name, &params, &lease)).await??,
            None => timeout(REQUEST_DEADLINE, self.api.create(&params, &lease)).await??,
        };
        if let Some(holder) = rival {
            tracing::warn!(holder, "took the lease from a holder that had gone silent");
        }
        Ok(true)
    }
}

/// The Lease with `identity` as its holder, if it may have it.
fn claimed(mut spec: LeaseSpec, identity: &str, unchanged_for: Duration) -> Option<LeaseSpec> {
    let now = Some(MicroTime(Timestamp::now()));
    match spec.holder_identity.as_deref() {
        Some(holder) if holder == identity => {}
        Some(holder) if !holder.is_empty() && unchanged_for < DURATION => return None,
        _ => {
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.holder_identity = Some(identity.into());
            spec.acquire_time = now.clone();
        }
    }
    Some(LeaseSpec { renew_time: now, lease_duration_seconds: DURATION.as_secs().try_into().ok(), ..spec })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_changes_hands_only_when_free_or_stale() {
        let first = claimed(LeaseSpec::default(), "a", Duration::ZERO).unwrap();
        assert_eq!(claimed(first.clone(), "b", RENEW_DEADLINE), None);
        assert_eq!(claimed(first.clone(), "a", Duration::ZERO).unwrap().lease_transitions, Some(0));
        let second = claimed(first, "b", DURATION).unwrap();
        assert_eq!((second.holder_identity.as_deref(), second.lease_transitions), (Some("b"), Some(1)));
    }
}
