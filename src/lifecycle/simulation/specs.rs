//! The jobs that the model runs.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use fastrand::Rng;

use crate::lifecycle::driver::Planned;
use crate::plan::fixtures::{job, manifest};
use crate::plan::{Controls, Plan, Problem, Site, plan_at};

/// The replicas, whether there is an agent, and the restart strategy.
const FIXED: [(u32, bool, &str); 5] = [
    (1, true, "InPlace"),
    (2, true, "InPlace"),
    (3, true, "InPlace"),
    (2, true, "Recreate"),
    (2, false, "Recreate"),
];
/// The restarts, the grace period and the lost timeout.
const POLICIES: [(u32, u32, u32); 4] = [(0, 30, 30), (1, 120, 90), (3, 5, 30), (3, 120, 10)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    gang: (u32, bool, &'static str),
    policy: (u32, u32, u32),
    pub is_queued: bool,
    /// Whether it has rules, and concerns and broken devices to use them on.
    pub has_rules: bool,
    /// `minReplicas` and `maxReplicas`.
    pub elastic: Option<(u32, u32)>,
    pub spares: u32,
    /// A size between the least and the most at which the job does not plan.
    pub invalid_size: Option<u32>,
    /// Whether the operator refuses the spec, as it may after an upgrade.
    pub is_refused: bool,
}

impl Spec {
    /// A job with the agent. The policy is the restarts, the grace period and the lost timeout.
    pub fn new(replicas: u32, strategy: &'static str, policy: (u32, u32, u32)) -> Self {
        let (is_queued, has_rules, elastic, spares, invalid_size, is_refused) = Default::default();
        Self {
            gang: (replicas, true, strategy),
            policy,
            is_queued,
            has_rules,
            elastic,
            spares,
            invalid_size,
            is_refused,
        }
    }

    pub fn fixed(rng: &mut Rng) -> Self {
        let index = rng.usize(..FIXED.len() * POLICIES.len());
        let (gang, policy) = (FIXED[index / POLICIES.len()], POLICIES[index % POLICIES.len()]);
        Self { gang, has_rules: gang.1 && rng.bool(), ..Self::new(gang.0, gang.2, policy) }
    }

    /// Gives a third of the elastic jobs a size at which they do not plan.
    pub fn elastic(rng: &mut Rng) -> Self {
        let mut spec = Self::fixed(rng);
        spec.invalid_size = (rng.u8(..3) == 0).then_some(if spec.gang.0 == 2 { 3 } else { 2 });
        spec.resize(rng);
        spec
    }

    /// Edits its sizes or its spares, as a user may at any time.
    pub fn resize(&mut self, rng: &mut Rng) {
        self.gang.1 = true;
        let most = rng.u32(1..=4);
        self.elastic = (rng.u8(..6) > 0).then_some((rng.u32(1..=most).min(rng.u32(1..=most)), most));
        // With such a bound the whole spec would be refused.
        self.elastic.take_if(|(least, most)| [Some(*least), Some(*most)].contains(&self.invalid_size));
        self.spares = if self.gang.2 == "InPlace" { rng.u32(..3) } else { 0 };
    }

    fn text(self) -> String {
        let ((replicas, agent, strategy), (restarts, grace, lost)) = (self.gang, self.policy);
        let lost = if agent { format!("lostTimeoutSeconds: {lost}") } else { String::new() };
        let rules = if self.has_rules {
            "[{when: Diverged, action: Fail}, {when: Idle, action: Suspend}]"
        } else {
            "[]"
        };
        let elastic = self.elastic.map_or("null".into(), |(least, most)| {
            format!(
                "{{minReplicas: {least}, maxReplicas: {most}, shrinkAfterSeconds: 4, growAfterSeconds: 3}}"
            )
        });
        format!(
            "replicas: {replicas}, elastic: {elastic}, launcher: {{agent: {agent}}}, scheduling: {{gang: Volcano}}, \
             failurePolicy: {{maxRestarts: {restarts}, restartStrategy: {strategy}, spares: {}, rules: {rules}, {lost}}}, \
             podTemplate: {{spec: {{terminationGracePeriodSeconds: {grace}}}}}",
            self.spares
        )
    }

    pub fn controls(self) -> Controls {
        serde_json::from_value(manifest(&self.text())["spec"].clone()).unwrap()
    }

    pub fn planned(self, size: Option<u32>) -> Planned {
        let is_invalid = size.is_some() && size == self.invalid_size;
        match self.is_refused || is_invalid {
            true => Err([Problem { field: "spec".into(), message: "is refused".into() }].into()),
            false => Ok(self.plan(size)),
        }
    }

    /// Each is planned once, since the seeds are many.
    pub fn plan(self, size: Option<u32>) -> Arc<Plan> {
        type Plans = HashMap<(Spec, Option<u32>), Arc<Plan>>;
        static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(Mutex::default);
        PLANS
            .lock()
            .unwrap()
            .entry((Self { invalid_size: None, is_refused: false, ..self }, size))
            .or_insert_with(|| {
                let mut job = job(&self.text());
                job.metadata.labels =
                    self.is_queued.then(|| [("kueue.x-k8s.io/queue-name".into(), "q".into())].into());
                plan_at(&job, 1, size, &Site::default()).unwrap().into()
            })
            .clone()
    }
}
