//! A gang's pods: layers of templates that all replicas share, then what sets each apart.

use serde_json::{Value, json};

use super::installer::installer;
use super::{
    AGENT_IMAGE_ANNOTATION, ATTEMPT_ID_LABEL, Attempt, POLICY_ANNOTATION, Place, TEMPLATE_HASH_ANNOTATION,
    avoidance, orders,
};
use crate::api::{ASSIGNMENT_ANNOTATION, ATTEMPT_LABEL, MAIN_CONTAINER, RUN_LABEL};
use crate::code;
use crate::digest::digest;
use crate::json::{merge, merged};
use crate::object::owned;
use crate::plan::{
    CONTAINER_LISTS, DeviceRequest, JOB_VARIABLES, MAX_SIDECARS, PLACE_VARIABLES, Plan, is_sidecar,
};
use crate::protocol::{
    self, AGENT, COORDINATION_PORT, Facts, Orders, ResolveError, STATUS_PORT, Text, Variable, Work, escape,
};
use crate::scheduling::pod_group;

/// Renders replicas one at a time, so that a large gang is never in memory whole.
pub struct Pods<'a> {
    plan: &'a Plan,
    attempt: Attempt,
    shared: Value,
    /// Before the gang has met, replicas go by their DNS names.
    facts: Facts,
}

/// A hash of what muster renders for a gang, less what may differ between its pods. A pod joins those of its
/// attempt only if its hash is theirs, which an upgrade or a change of the site's settings may have altered.
pub fn template_hash(plan: &Plan) -> String {
    let attempt = Attempt::first();
    let (policy, metrics, logs, checkpoints, replaceable) = Default::default();
    let mut orders = Orders { policy, metrics, logs, checkpoints, replaceable, ..orders(plan, &attempt) };
    // The work differs from size to size. It follows from the spec and from muster's version, which stands for it.
    orders.work = Work::default();
    orders.rendezvous.replicas = 0;
    let mut template = template(plan, &attempt, &orders);
    // Pods take the job's labels, which tools such as Helm change at any time.
    template["metadata"]["labels"] = Value::Null;
    digest(&format!("{}{template}", env!("CARGO_PKG_VERSION")), 16)
}

fn template(plan: &Plan, attempt: &Attempt, orders: &Orders) -> Value {
    merged(&[
        &base(plan, attempt),
        &if plan.agent { agent(plan, orders) } else { Value::Null },
        &code(plan),
        &devices(plan),
        &plan.devices.template,
        &pod_group::membership(plan, attempt.number),
        &plan.pod.template.parse(),
        &with_trainer(json!({}), json!({"env": plan.container.env})),
        &attempt.placement,
        &avoidance::avoided_nodes(attempt),
    ])
}

impl<'a> Pods<'a> {
    pub fn new(plan: &'a Plan, attempt: &Attempt) -> Self {
        let mut shared = template(plan, attempt, &orders(plan, attempt));
        if plan.is_replaceable() {
            shared["metadata"]["annotations"][TEMPLATE_HASH_ANNOTATION] = json!(template_hash(plan));
        }
        let mut facts = Facts::new(plan.identity.hosts(plan.replicas), &[]);
        facts.restarts = attempt.counters.starts;
        Self { plan, attempt: attempt.clone(), shared, facts }
    }

    pub fn pod(&self, replica: u32) -> Result<Value, ResolveError> {
        let (plan, identity, attempt) = (self.plan, &self.plan.identity, &self.attempt);
        let (resize_count, member) =
            (attempt.replacements.resize_count, attempt.replacements.member(replica));
        // A pod that a resize has moved keeps its host name, and NCCL takes two of one name for one machine.
        let host = if resize_count == 0 { replica.to_string() } else { format!("{replica}-{resize_count}") };
        let name = identity.pod_after(resize_count, member, attempt.number);
        let pod = merged(&[
            &self.shared,
            &self.own(attempt.place(plan, replica), &name, &host),
            &claimed_volumes(plan, replica),
            &plan.devices.template_for(replica, &identity.attempt_id(attempt.number)),
            &avoidance::lost_node(identity, attempt, replica),
        ]);
        let facts = self.facts.at(replica, 0, plan.work.slots);
        let mut env = rendered(plan.container.wiring.iter().cloned(), &facts)?;
        env.extend(plan.agent.then(|| variable(protocol::REPLICA_VARIABLE, &replica.to_string())));
        let command = if plan.agent { Value::Null } else { plain_command(plan, &facts)? };
        Ok(wired(
            pod,
            &merged(&[&json!({"env": env}), &command]),
            rendered(plan.sidecar_variables(), &facts)?,
        ))
    }

    /// A pod with no place yet, and so with no variable of rank or size.
    pub fn spare(&self, number: u32) -> Result<Value, ResolveError> {
        let (plan, identity, attempt) = (self.plan, &self.plan.identity, self.attempt.number);
        let place = Place { run: identity.run, attempt, spare: Some(number), ..Place::default() };
        let own = self.own(place, &identity.spare(number, attempt), &format!("spare{number}"));
        let is_of_job = |given: &&Variable| JOB_VARIABLES.contains(&&*given.name);
        let mut env = rendered(plan.container.wiring.iter().filter(is_of_job).cloned(), &self.facts)?;
        env.push(variable(protocol::SPARE_VARIABLE, &number.to_string()));
        let others = plan.sidecar_variables().filter(|given| !PLACE_VARIABLES.contains(&&*given.name));
        Ok(wired(merged(&[&self.shared, &own]), &json!({"env": env}), rendered(others, &self.facts)?))
    }

    /// What names one pod, as a pod template.
    fn own(&self, place: Place, name: &str, host: &str) -> Value {
        let identity = &self.plan.identity;
        let mut metadata = place.metadata(identity);
        metadata["name"] = json!(name);
        let subdomain = self.plan.may_have_peers().then(|| identity.job_object_name());
        json!({"metadata": metadata, "spec": {"hostname": identity.hostname(host), "subdomain": subdomain}})
    }
}

/// Lays the pod's containers over muster's variables, so that the user's own win and can refer to those.
fn wired(mut pod: Value, trainer_wiring: &Value, sidecar_env: Vec<Value>) -> Value {
    if let Some(trainer) = pod.pointer_mut("/spec/containers/0") {
        *trainer = merged(&[trainer_wiring, trainer]);
    }
    let wiring = json!({"env": sidecar_env, "terminationMessagePolicy": "FallbackToLogsOnError"});
    let mut left = MAX_SIDECARS;
    for list in CONTAINER_LISTS {
        let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for container in containers.filter(|container| is_sidecar(container)).take(left) {
            *container = merged(&[&wiring, container]);
            left -= 1;
        }
    }
    pod
}

/// The volumes of a replica's own claims, as a pod template.
fn claimed_volumes(plan: &Plan, replica: u32) -> Value {
    let volumes = plan.volume_claims.iter().map(|claim| {
        let name = plan.identity.volume_claim(&claim.volume, replica);
        json!({"name": claim.volume, "persistentVolumeClaim": {"claimName": name}})
    });
    if plan.volume_claims.is_empty() {
        Value::Null
    } else {
        json!({"spec": {"volumes": Vec::from_iter(volumes)}})
    }
}

fn rendered(variables: impl Iterator<Item = Variable>, facts: &Facts) -> Result<Vec<Value>, ResolveError> {
    variables.map(|set| Ok(variable(&set.name, &set.value.render(facts)?))).collect()
}

fn base(plan: &Plan, attempt: &Attempt) -> Value {
    let mut pod = owned(("v1", "Pod"), "", &plan.identity);
    let labels = json!({
        RUN_LABEL: plan.identity.run.to_string(),
        ATTEMPT_LABEL: attempt.number.to_string(),
        ATTEMPT_ID_LABEL: plan.identity.attempt_id(attempt.number),
    });
    pod["metadata"]["labels"] = merged(&[&pod["metadata"]["labels"], &plan.pod.labels.parse(), &labels]);
    pod["metadata"]["annotations"] = json!({
        "kubectl.kubernetes.io/default-container": MAIN_CONTAINER,
        // An autoscaler that evicts one pod to free its node stops the whole gang.
        "karpenter.sh/do-not-disrupt": "true",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    });

    let scratch =
        plan.container.scratch.iter().map(|path| (format!("muster{}", path.replace('/', "-")), path));
    let (volumes, mounts): (Vec<_>, Vec<_>) = scratch
        .map(|(name, path)| {
            let folder = if path == "/dev/shm" { json!({"medium": "Memory"}) } else { json!({}) };
            (json!({"name": name, "emptyDir": folder}), json!({"name": name, "mountPath": path}))
        })
        .unzip();
    pod["spec"] = json!({
        "restartPolicy": "Never",
        // Every job's leader Service would otherwise add its variables to every trainer of the namespace.
        "enableServiceLinks": false,
        "volumes": volumes,
        "containers": [{"name": MAIN_CONTAINER, "volumeMounts": mounts, "terminationMessagePolicy": "FallbackToLogsOnError"}],
    });
    if plan.pod.host_network {
        // Declared ports become host ports, by which the scheduler keeps two gangs off one node.
        let agent_ports = if plan.agent { &[COORDINATION_PORT, STATUS_PORT][..] } else { &[] };
        let ports = std::iter::once(&plan.container.port).chain(agent_ports);
        let ports: Vec<_> = ports.map(|port| json!({"containerPort": port, "hostPort": port})).collect();
        merge(
            &mut pod,
            &with_trainer(json!({"dnsPolicy": "ClusterFirstWithHostNet"}), json!({"ports": ports})),
        );
    }
    pod
}

fn agent(plan: &Plan, orders: &Orders) -> Value {
    let annotation = |path: &str, key: &str| json!({"path": path, "fieldRef": {"fieldPath": format!("metadata.annotations['{key}']")}});
    let share = plan.work.share.iter().map(|share| annotation(protocol::SHARE_FILE, &share.annotation));
    let mut files: Vec<_> = share.chain([annotation(protocol::POLICY_FILE, POLICY_ANNOTATION)]).collect();
    files.extend(plan.is_replaceable().then(|| annotation(protocol::ASSIGNMENT_FILE, ASSIGNMENT_ANNOTATION)));
    let mut sources = vec![json!({"downwardAPI": {"items": files}})];
    sources.extend(plan.needs_keys().then(|| json!({"secret": {"name": plan.identity.job_object_name()}})));

    let mut spec = json!({
        "initContainers": [installer(plan)],
        "volumes": [{"name": "muster", "emptyDir": {}}, {"name": "muster-given", "projected": {"sources": sources}}],
    });
    // Kubernetes adds the service account's pull secrets only to a pod that lists none.
    if !plan.pod.agent_image.pull_secrets.is_empty() {
        spec["imagePullSecrets"] =
            plan.pod.agent_image.pull_secrets.iter().map(|name| json!({"name": name})).collect();
    }
    let trainer = json!({
        "command": [AGENT, "run"],
        "env": [
            {"name": protocol::ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            variable(protocol::ORDERS_VARIABLE, &json!(orders).to_string()),
        ],
        "volumeMounts": [
            {"name": "muster", "mountPath": protocol::HOME},
            {"name": "muster-given", "mountPath": protocol::GIVEN, "readOnly": true},
        ],
        // The probe never fails the pod, since the operator enforces the start timeout.
        "startupProbe": {
            "httpGet": {"path": protocol::STARTED_PATH, "port": STATUS_PORT},
            "periodSeconds": 1,
            "failureThreshold": i32::MAX,
        },
    });
    let mut pod = with_trainer(spec, trainer);
    pod["metadata"] = json!({"annotations": {POLICY_ANNOTATION: json!(orders.policy).to_string(), AGENT_IMAGE_ANNOTATION: plan.agent_image()}});
    pod
}

/// The Secrets are not optional: the kubelet then tries again within moments, and not at its next sync a minute later.
fn code(plan: &Plan) -> Value {
    if plan.code_secrets.is_empty() {
        return Value::Null;
    }
    let sources = plan.code_secrets.iter().enumerate().map(|(index, name)| {
        json!({"secret": {"name": name, "items": [{"key": code::SECRET_KEY, "path": index.to_string()}]}})
    });
    with_trainer(
        json!({"volumes": [{"name": "muster-code", "projected": {"sources": Vec::from_iter(sources)}}]}),
        json!({"volumeMounts": [{"name": "muster-code", "mountPath": protocol::CODE_PARTS, "readOnly": true}]}),
    )
}

fn devices(plan: &Plan) -> Value {
    match &plan.devices.request {
        DeviceRequest::Nothing => Value::Null,
        DeviceRequest::Resource(name) => {
            let count = json!({name: plan.devices.count.to_string()});
            with_trainer(json!({}), json!({"resources": {"limits": count, "requests": count}}))
        }
        DeviceRequest::Claim(_) => with_trainer(
            json!({"resourceClaims": [{"name": "muster-devices", "resourceClaimTemplateName": plan.identity.run_object_name()}]}),
            json!({"resources": {"claims": [{"name": "muster-devices"}]}}),
        ),
    }
}

/// Without the agent, the kubelet expands the user's references.
fn plain_command(plan: &Plan, facts: &Facts) -> Result<Value, ResolveError> {
    let words = plan.work.launch.command.iter().map(|word| match word {
        Text::Expand(text) => Ok(text.clone()),
        other => other.render(facts).map(|text| escape(&text)),
    });
    let mut command = words.collect::<Result<Vec<_>, _>>()?;
    let args = command.split_off(plan.container.command_words.min(command.len()));
    let [command, args] = [command, args].map(|words| Some(words).filter(|words| !words.is_empty()));
    Ok(json!({"command": command, "args": args}))
}

fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": escape(value)})
}

/// A pod template of these pod settings and these settings of the main container.
fn with_trainer(mut spec: Value, mut trainer: Value) -> Value {
    trainer["name"] = json!(MAIN_CONTAINER);
    spec["containers"] = json!([trainer]);
    json!({"spec": spec})
}
