//! The choice of gang scheduler and of queues, and what the job's labels and annotations ask of them.

use std::collections::BTreeMap;

use k8s_openapi::jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pod::EffectivePod;
use super::policy::START_TIMEOUT_SECONDS;
use super::{Findings, Plan, Site};
use crate::api::{GangScheduler, REPLICA_LABEL, TrainingJob};
use crate::json::{items, without_nulls};

pub const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
pub const TIME_LIMIT_LABEL: &str = "kueue.x-k8s.io/max-exec-time-seconds";
const POD_SET_PREFIX: &str = "kueue.x-k8s.io/podset-";
const PROVISIONING_PREFIX: &str = "provreq.kueue.x-k8s.io/";
const STALENESS_ANNOTATION: &str = "kai.scheduler/staleness-grace-period";
/// How the annotations that are read from a job begin.
pub const SCHEDULING_ANNOTATIONS: [&str; 5] = [
    POD_SET_PREFIX,
    PROVISIONING_PREFIX,
    STALENESS_ANNOTATION,
    "kai.scheduler/topology",
    "volcano.sh/network-topology",
];

#[derive(Clone, Debug)]
pub struct Scheduling {
    pub gang_scheduler: GangScheduler,
    /// The queue of Volcano or KAI.
    pub scheduler_queue: Option<String>,
    /// Further fields of the PodGroup's spec.
    pub group_fields: Value,
    pub kueue: Option<Queue>,
}

/// A job's place in Kueue.
#[derive(Clone, Debug)]
pub struct Queue {
    pub name: String,
    pub priority_class: Option<String>,
    pub max_seconds: Option<i32>,
    /// The `topologyRequest` of its pod set.
    pub topology: Value,
    /// The annotations that Kueue passes to a ProvisioningRequest.
    pub provisioning: BTreeMap<String, String>,
}

pub fn plan(job: &TrainingJob, site: &Site, pod: &EffectivePod, findings: &mut Findings) -> Scheduling {
    let label = |name: &str| job.metadata.labels.as_ref()?.get(name).cloned();
    let given = job.spec.scheduling.clone().unwrap_or_default();
    let gang_scheduler = given.gang.or(site.gang).unwrap_or(GangScheduler::None);
    let has_queues = matches!(gang_scheduler, GangScheduler::Volcano | GangScheduler::KAI);
    let is_known = given.gang.is_some() || !site.is_unknown;
    if given.queue.is_some() && is_known && !has_queues {
        let message = "only Volcano and KAI have queues: set scheduling.gang, \
                       or for Kueue set the label kueue.x-k8s.io/queue-name";
        findings.refuse("spec.scheduling.queue", message);
    }
    // KAI's users name a queue by this label, but KAI reads it only for the PodGroups that it makes itself.
    let default_queue = (gang_scheduler == GangScheduler::KAI)
        .then(|| label("kai.scheduler/queue").unwrap_or_else(|| "default-queue".into()));
    let group_fields = match gang_scheduler {
        GangScheduler::Volcano => volcano_fields(&Hints::new(job, pod), findings),
        GangScheduler::KAI => {
            let timeout = job.spec.failure_policy.as_ref().and_then(|policy| policy.start_timeout_seconds);
            kai_fields(&Hints::new(job, pod), timeout.unwrap_or(START_TIMEOUT_SECONDS), findings)
        }
        GangScheduler::None | GangScheduler::Coscheduling => Value::Null,
    };
    let queue_name = label(QUEUE_LABEL).filter(|name| !name.is_empty());
    let kueue = queue_name.map(|name| queue(name, &Hints::new(job, pod), findings));
    Scheduling { gang_scheduler, scheduler_queue: given.queue.or(default_queue), group_fields, kueue }
}

/// The labels and annotations of the job and of its pods.
struct Hints {
    job: Metadata,
    pod: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

/// One label or annotation.
struct Hint<'a> {
    field: String,
    value: &'a str,
}

impl Hints {
    fn new(job: &TrainingJob, pod: &EffectivePod) -> Self {
        #[derive(Default, Deserialize)]
        struct Template {
            metadata: Metadata,
        }
        let labels = job.metadata.labels.clone().unwrap_or_default();
        let annotations = job.metadata.annotations.clone().unwrap_or_default();
        Self { job: Metadata { labels, annotations }, pod: pod.template.parse::<Template>().metadata }
    }

    fn job_label(&self, key: &str) -> Option<Hint<'_>> {
        Hint::find("metadata.labels", &self.job.labels, key)
    }

    fn pod_annotation(&self, key: &str) -> Option<Hint<'_>> {
        Hint::find("spec.podTemplate.metadata.annotations", &self.pod.annotations, key)
    }

    /// The job's own wins over that of its pods, which may come from the site.
    fn label(&self, key: &str) -> Option<Hint<'_>> {
        self.job_label(key).or_else(|| Hint::find("spec.podTemplate.metadata.labels", &self.pod.labels, key))
    }

    fn annotation(&self, key: &str) -> Option<Hint<'_>> {
        Hint::find("metadata.annotations", &self.job.annotations, key).or_else(|| self.pod_annotation(key))
    }
}

impl<'a> Hint<'a> {
    fn find(path: &str, entries: &'a BTreeMap<String, String>, key: &str) -> Option<Self> {
        let value = entries.get(key).filter(|value| !value.is_empty())?;
        Some(Self { field: format!("{path}.{key}"), value })
    }

    /// A value that cannot be read is left out with a warning, so that a job which runs without it still does.
    fn read<T>(self, expected: &str, parse: fn(&str) -> Option<T>, findings: &mut Findings) -> Option<T> {
        let parsed = parse(self.value);
        if parsed.is_none() {
            findings.warn(self.field, format!("is ignored: write {expected}"));
        }
        parsed
    }

    fn positive(self, findings: &mut Findings) -> Option<i32> {
        self.read("a whole number above 0", |text| text.parse().ok().filter(|number| *number > 0), findings)
    }
}

fn queue(name: String, hints: &Hints, findings: &mut Findings) -> Queue {
    for key in hints.job.annotations.keys().filter(|key| key.starts_with(POD_SET_PREFIX)) {
        let message = "Kueue reads this from pods: move it to spec.podTemplate.metadata.annotations";
        findings.warn(format!("metadata.annotations.{key}"), message);
    }
    let annotations = hints.pod.annotations.iter().chain(&hints.job.annotations);
    let provisioning = annotations.filter(|(key, _)| key.starts_with(PROVISIONING_PREFIX));
    Queue {
        name,
        priority_class: hints.job_label("kueue.x-k8s.io/priority-class").map(|class| class.value.into()),
        max_seconds: hints.job_label(TIME_LIMIT_LABEL).and_then(|limit| limit.positive(findings)),
        topology: topology_request(hints, findings),
        provisioning: provisioning.map(|(key, value)| (key.clone(), value.clone())).collect(),
    }
}

/// One level of slices in Kueue's topology.
#[derive(Deserialize, Serialize)]
struct SliceLayer {
    topology: String,
    size: i32,
}

fn topology_request(hints: &Hints, findings: &mut Findings) -> Value {
    let hint = |name: &str| hints.pod_annotation(&format!("{POD_SET_PREFIX}{name}"));
    // Kueue keeps neighbouring replicas together by this label, also where the job asks for no topology.
    let mut request = json!({"podIndexLabel": REPLICA_LABEL});
    if let Some(level) = hint("required-topology") {
        request["required"] = json!(level.value);
    } else if let Some(level) = hint("preferred-topology") {
        request["preferred"] = json!(level.value);
    } else if let Some(anywhere) = hint("unconstrained-topology") {
        let parse = |text: &str| text.to_lowercase().parse::<bool>().ok();
        request["unconstrained"] = json!(anywhere.read("true or false", parse, findings));
    }
    match (hint("slice-required-topology-constraints"), hint("slice-required-topology"), hint("slice-size")) {
        (Some(layers), ..) => {
            let expected = r#"a list of 1 to 3 layers, like [{"topology": "example.org/rack", "size": 4}]"#;
            let parse = |text: &str| {
                serde_json::from_str::<Vec<SliceLayer>>(text)
                    .ok()
                    .filter(|all| (1..=3).contains(&all.len()) && all.iter().all(|layer| layer.size > 0))
            };
            request["podsetSliceRequiredTopologyConstraints"] = json!(layers.read(expected, parse, findings));
        }
        (None, Some(level), Some(size)) => {
            let size = size.positive(findings);
            request["podSetSliceRequiredTopology"] = json!(size.and(Some(level.value)));
            request["podSetSliceSize"] = json!(size);
        }
        (None, Some(half), None) | (None, None, Some(half)) => {
            let message = "is ignored: set both podset-slice-required-topology and podset-slice-size";
            findings.warn(half.field, message);
        }
        (None, None, None) => {}
    }
    without_nulls(&request)
}

/// How many pods Kueue places at a time for this `topologyRequest`. The first of several layers is the largest.
pub fn slice_size(request: &Value) -> u32 {
    let layers = items(&request["podsetSliceRequiredTopologyConstraints"]).map(|layer| &layer["size"]);
    let size = layers.chain([&request["podSetSliceSize"]]).find_map(Value::as_u64);
    size.and_then(|size| size.try_into().ok()).unwrap_or(1).max(1)
}

/// Kueue admits any number of pods, but finds nodes only for whole slices of them.
pub(super) fn check_slices(plan: &Plan, findings: &mut Findings) {
    let Some(queue) = &plan.scheduling.kueue else { return };
    let (slice, least, pods) = (slice_size(&queue.topology), plan.elastic.least(), plan.elastic.pods());
    let placed = pods - pods % slice;
    let rule = format!("Kueue places only whole slices of {slice} pods");
    if placed < least {
        let message =
            format!("{rule}, so it would never place {least}: use a multiple, or another slice size");
        findings.refuse("spec.replicas", message);
    } else if placed < pods {
        let field = if plan.elastic.spares > 0 { "spec.failurePolicy.spares" } else { "spec.elastic" };
        findings.warn(field, format!("{rule}, so the job gets {placed} of its {pods}: make that a multiple"));
    } else if least < plan.elastic.wanted() && least % slice != 0 {
        let message = format!(
            "{rule}, so the job waits for quota for {}: use a multiple",
            least.next_multiple_of(slice)
        );
        findings.warn("spec.elastic.minReplicas", message);
    }
}

/// KAI reads these only for the PodGroups that it makes itself.
fn kai_fields(hints: &Hints, start_timeout: u32, findings: &mut Findings) -> Value {
    let known = |text: &str| ["preemptible", "non-preemptible"].into_iter().find(|known| *known == text);
    let preemptibility = hints.label("kai.scheduler/preemptibility");
    let preemptibility =
        preemptibility.and_then(|hint| hint.read("preemptible or non-preemptible", known, findings));
    let [topology, required, preferred] = ["", "-required-placement", "-preferred-placement"]
        .map(|suffix| hints.annotation(&format!("kai.scheduler/topology{suffix}")));
    if let (None, Some(level)) = (&topology, required.as_ref().or(preferred.as_ref())) {
        findings.warn(&level.field, "is ignored: name the Topology in the annotation kai.scheduler/topology");
    }
    let constraint = topology.map(|topology| {
        json!({
            "topology": topology.value,
            "requiredTopologyLevel": required.map(|level| level.value),
            "preferredTopologyLevel": preferred.map(|level| level.value),
        })
    });
    // KAI evicts a group that has lacked a pod for this long, and its own 60 s would cut a replacement's wait short.
    let staleness = hints.annotation(STALENESS_ANNOTATION);
    let staleness = staleness
        .and_then(|hint| hint.read("a duration such as 30m, or -1s for never", staleness_seconds, findings));
    without_nulls(&json!({
        "preemptibility": preemptibility,
        "topologyConstraint": constraint,
        "stalenessGracePeriod": format!("{}s", staleness.unwrap_or(start_timeout.into())),
    }))
}

/// The API server takes any text for the period, so it is written anew in a form that KAI is sure to read.
fn staleness_seconds(text: &str) -> Option<i64> {
    let period: SignedDuration = if text == "0" { SignedDuration::ZERO } else { text.parse().ok()? };
    Some(if period.is_negative() { -1 } else { period.as_secs().min(i32::MAX.into()) })
}

/// Volcano reads these only for the PodGroups that it makes itself.
fn volcano_fields(hints: &Hints, findings: &mut Findings) -> Value {
    let [mode, tier] =
        ["mode", "highest-tier"].map(|name| hints.annotation(&format!("volcano.sh/network-topology-{name}")));
    let known = |text: &str| ["hard", "soft"].into_iter().find(|known| known.eq_ignore_ascii_case(text));
    let mode = mode.and_then(|mode| mode.read("hard or soft", known, findings));
    let tier = tier.and_then(|tier| tier.read("a whole number", |text| text.parse::<u32>().ok(), findings));
    let topology = (mode.is_some() || tier.is_some())
        .then(|| json!({"mode": mode.unwrap_or("hard"), "highestTierAllowed": tier}));
    without_nulls(&json!({"networkTopology": topology}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::job;
    use crate::plan::{Plan, plan};

    /// A queued job with more labels and annotations of its own, each the inside of a YAML flow mapping.
    fn planned(labels: &str, annotations: &str, spec: &str) -> Plan {
        let mut job = job(spec);
        job.metadata.labels = serde_saphyr::from_str(&format!("{{{QUEUE_LABEL}: q, {labels}}}")).unwrap();
        job.metadata.annotations = serde_saphyr::from_str(&format!("{{{annotations}}}")).unwrap();
        plan(&job, 1, &Site::default()).unwrap()
    }

    fn on_pods(annotations: &str) -> String {
        let annotations = annotations.replace('@', POD_SET_PREFIX);
        format!("podTemplate: {{metadata: {{annotations: {{{annotations}}}}}}}")
    }

    #[test]
    fn a_queue_may_rely_on_the_scheduler_of_an_unknown_site() {
        let passes = |spec, site| plan(&job(spec), 1, &site).is_ok();
        assert!(passes("scheduling: {queue: q}", Site::unknown()));
        assert!(!passes("scheduling: {queue: q}", Site::default()));
        assert!(!passes("scheduling: {queue: q, gang: Coscheduling}", Site::unknown()));
    }

    #[test]
    fn each_of_kueues_topology_annotations_becomes_a_request() {
        for (annotations, mut expected) in [
            ("", json!({})),
            ("@required-topology: rack, @preferred-topology: host", json!({"required": "rack"})),
            ("@unconstrained-topology: 'True'", json!({"unconstrained": true})),
            (
                "@preferred-topology: block, @slice-required-topology: rack, @slice-size: '4'",
                json!({"preferred": "block", "podSetSliceRequiredTopology": "rack", "podSetSliceSize": 4}),
            ),
            (
                r#"@slice-required-topology-constraints: '[{"topology": "rack", "size": 2}]'"#,
                json!({"podsetSliceRequiredTopologyConstraints": [{"topology": "rack", "size": 2}]}),
            ),
        ] {
            let plan = planned("", "", &format!("replicas: 4, {}", on_pods(annotations)));
            expected["podIndexLabel"] = json!(REPLICA_LABEL);
            assert_eq!(plan.scheduling.kueue.unwrap().topology, expected);
            assert_eq!(plan.warnings, []);
        }
    }

    #[test]
    fn the_gang_schedulers_hints_are_read_from_the_job_and_from_its_pods() {
        let kai = "kai.scheduler/topology: hall, kai.scheduler/topology-required-placement: zone";
        let pods = on_pods("kai.scheduler/topology: other, kai.scheduler/topology-preferred-placement: rack");
        let spec = format!("scheduling: {{gang: KAI}}, {pods}");
        let constraint =
            json!({"topology": "hall", "requiredTopologyLevel": "zone", "preferredTopologyLevel": "rack"});
        assert_eq!(
            planned("kai.scheduler/preemptibility: preemptible", kai, &spec).scheduling.group_fields,
            json!({"preemptibility": "preemptible", "topologyConstraint": constraint, "stalenessGracePeriod": "1800s"})
        );
        for (annotation, expected) in [
            ("highest-tier: '2'", json!({"mode": "hard", "highestTierAllowed": 2})),
            ("mode: Soft", json!({"mode": "soft"})),
        ] {
            let pods = on_pods(&format!("volcano.sh/network-topology-{annotation}"));
            let plan = planned("", "", &format!("scheduling: {{gang: Volcano}}, {pods}"));
            assert_eq!(plan.scheduling.group_fields, json!({"networkTopology": expected}));
        }
    }

    #[test]
    fn kai_waits_for_a_replacement_as_long_as_the_job_does_unless_its_annotation_says_otherwise() {
        for (given, period) in [("''", "7200s"), ("1h30m", "5400s"), ("-1ms", "-1s"), ("'0'", "0s")] {
            let spec = "scheduling: {gang: KAI}, failurePolicy: {startTimeoutSeconds: 7200}";
            let plan = planned("", &format!("{STALENESS_ANNOTATION}: {given}"), spec);
            assert_eq!(plan.scheduling.group_fields["stalenessGracePeriod"], period);
        }
    }

    #[test]
    fn pods_that_fill_no_whole_slice_are_warned_of_or_refused() {
        let layers = r#"@slice-required-topology-constraints: '[{"topology": "a", "size": 4}, {"topology": "b", "size": 2}]'"#;
        for slices in ["@slice-required-topology: rack, @slice-size: '4'", layers].map(on_pods) {
            for (spec, fields) in [
                ("replicas: 8, failurePolicy: {spares: 4}, elastic: {minReplicas: 4}", &[][..]),
                ("replicas: 6, failurePolicy: {spares: 2}", &[]),
                ("replicas: 8, failurePolicy: {spares: 1}", &["spec.failurePolicy.spares"]),
                ("replicas: 8, elastic: {minReplicas: 3}", &["spec.elastic.minReplicas"]),
                ("replicas: 6, elastic: {minReplicas: 4}", &["spec.elastic"]),
            ] {
                let warnings = planned("", "", &format!("{spec}, {slices}")).warnings;
                assert_eq!(Vec::from_iter(warnings.iter().map(|warning| &*warning.field)), fields, "{spec}");
            }
            let mut job = job(&format!("replicas: 6, {slices}"));
            job.metadata.labels = Some([(QUEUE_LABEL.into(), "q".into())].into());
            assert!(plan(&job, 1, &Site::default()).unwrap_err()[0].message.contains("never place 6"));
        }
    }

    #[test]
    fn a_hint_that_cannot_be_followed_is_left_out_with_a_warning() {
        let (kai, volcano) = ("scheduling: {gang: KAI}", "scheduling: {gang: Volcano}");
        for (plan, key) in [
            (planned("kueue.x-k8s.io/max-exec-time-seconds: 1h", "", ""), "seconds"),
            (planned("kueue.x-k8s.io/max-exec-time-seconds: '0'", "", ""), "seconds"),
            (planned("", "kueue.x-k8s.io/podset-required-topology: rack", ""), "required-topology"),
            (planned("", "", &on_pods("@slice-required-topology: rack")), "slice-required-topology"),
            (planned("", "", &on_pods("@slice-required-topology: rack, @slice-size: x")), "size"),
            (planned("", "", &on_pods("@slice-required-topology-constraints: '[]'")), "constraints"),
            (planned("", "", &on_pods("@unconstrained-topology: maybe")), "unconstrained-topology"),
            (planned("", "kai.scheduler/staleness-grace-period: soon", kai), "period"),
            (planned("kai.scheduler/preemptibility: never", "", kai), "preemptibility"),
            (planned("", "kai.scheduler/topology-required-placement: rack", kai), "placement"),
            (planned("", "volcano.sh/network-topology-highest-tier: '-1'", volcano), "tier"),
        ] {
            assert!(matches!(&plan.warnings[..], [only] if only.field.ends_with(key)), "{:?}", plan.warnings);
            let Scheduling { group_fields, kueue, .. } = plan.scheduling;
            assert!(
                group_fields.is_null()
                    || group_fields == json!({})
                    || group_fields == json!({"stalenessGracePeriod": "1800s"})
            );
            let Queue { max_seconds, topology, .. } = kueue.unwrap();
            assert_eq!((max_seconds, topology), (None, json!({"podIndexLabel": REPLICA_LABEL})));
        }
    }
}
