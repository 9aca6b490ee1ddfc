//! One test's share of the cluster: a namespace, a folder, and a report if it fails.

use std::any::Any;
use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock};

use serde_json::{Value, json};

use super::cluster::{self, OPERATOR_NAMESPACE};
use super::{Job, Manifest, name, wait_until};

static TURNS: RwLock<()> = RwLock::new(());

/// Dropping it cleans up, after printing what happened if the test has failed.
pub struct Test {
    /// Named after the test.
    pub namespace: String,
    /// A folder of this machine that any user in a pod may write to.
    pub folder: PathBuf,
    undo: Vec<Vec<String>>,
    _turn: Box<dyn Any>,
}

impl Test {
    /// Starts a test that runs beside others.
    pub fn start() -> Self {
        Self::with_turn(Box::new(TURNS.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Starts a test that has the cluster to itself, to disturb nodes or the operator.
    pub fn alone() -> Self {
        Self::with_turn(Box::new(TURNS.write().unwrap_or_else(PoisonError::into_inner)))
    }

    fn with_turn(turn: Box<dyn Any>) -> Self {
        let thread = std::thread::current();
        let title = thread.name().unwrap_or("test").rsplit("::").next().unwrap().replace('_', "-");
        let namespace = format!("{title:.40}-{:06x}", fastrand::u32(..1 << 24));
        let folder = cluster::folder().join(&namespace);
        std::fs::create_dir(&folder).unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        cluster::run(&["kubectl", "create", "namespace", &namespace]);
        let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
        wait_until("the namespace's service account", || cluster::read(&account).is_some());
        Self { namespace, folder, undo: Vec::new(), _turn: turn }
    }

    /// Has `e2e/cluster` run with these arguments at the end, pass or fail: `["thaw", "node1"]`.
    pub fn afterwards(&mut self, arguments: &[&str]) {
        self.undo.push(arguments.iter().map(|&word| word.to_owned()).collect());
    }

    /// For a test that scales the operator down.
    pub fn restore_operator_afterwards(&mut self) {
        let namespace = cluster::OPERATOR_NAMESPACE;
        self.afterwards(&["kubectl", "scale", "deployment/muster", "--replicas=1", "-n", namespace]);
    }

    /// Makes a webhook that is down, so that these requests on objects with these labels soon start to fail.
    /// Gives its name, for `kubectl delete`.
    pub fn fail_requests(&mut self, operation: &str, resource: &str, labels: &str) -> String {
        let namespace = self.namespace.clone();
        let webhook = format!("validatingwebhookconfiguration/{namespace}");
        self.afterwards(&["kubectl", "delete", "--ignore-not-found", &webhook]);
        self.apply(format!(
            "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{name: {namespace}}}
webhooks:
  - name: down.example.org
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {{service: {{namespace: {namespace}, name: absent}}}}
    rules: [{{apiGroups: [''], apiVersions: [v1], operations: [{operation}], resources: [{resource}]}}]
    namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {namespace}}}}}
    objectSelector: {{matchLabels: {labels}}}"
        ));
        webhook
    }

    /// Runs kubectl in the namespace, and gives its output or its complaint.
    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<String, String> {
        cluster::script("cluster", &[&["kubectl", "-n", &self.namespace], arguments].concat(), input)
    }

    /// Runs kubectl in the namespace.
    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.try_kubectl(arguments, "").unwrap()
    }

    /// Evicts a pod, as a drain does.
    #[track_caller]
    pub fn evict(&self, pod: &str) {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", self.namespace);
        self.try_kubectl(&["create", "--raw", &path, "-f", "-"], &eviction.to_string()).unwrap();
    }

    /// Applies a manifest or any YAML, and gives the refusal if there is one.
    pub fn try_apply(&self, yaml: impl Display) -> Result<String, String> {
        self.try_kubectl(&["apply", "-f", "-"], &yaml.to_string())
    }

    /// Applies a manifest or any YAML.
    #[track_caller]
    pub fn apply(&self, yaml: impl Display) {
        self.try_apply(yaml).unwrap();
    }

    /// Applies a job.
    #[track_caller]
    pub fn submit(&self, manifest: Manifest) -> Job<'_> {
        self.apply(&manifest);
        self.job(name(&manifest.0))
    }

    /// A job that was made some other way.
    pub fn job(&self, name: &str) -> Job<'_> {
        Job { test: self, name: name.to_owned() }
    }

    /// Mounts the test's folder at `path` in every pod.
    pub fn share(&self, manifest: Manifest, path: &str) -> Manifest {
        manifest.mount("shared", &self.folder, path, false)
    }

    /// Writes a file in the test's folder.
    pub fn write(&self, file: &str, content: &str) {
        let path = self.folder.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    /// The namespace's objects of a core kind: `pods`, `services`, `events`. A query may follow.
    pub fn list(&self, resource: &str) -> Vec<Value> {
        cluster::list(&format!("/api/v1/namespaces/{}/{resource}", self.namespace))
    }

    /// The operator's API writes in the namespace so far.
    pub fn operator_writes(&self) -> Vec<Value> {
        let writes = cluster::run(&["writes", cluster::OPERATOR_USER]);
        let writes = writes.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let writes: Vec<_> = writes.filter(|write| write["namespace"] == *self.namespace).collect();
        assert!(!writes.is_empty(), "the audit log shows none of the operator's writes");
        writes
    }

    /// Must not panic, since a panic is already under way.
    fn report(&self) {
        let show = |title: &str, arguments: &[&str]| {
            let (Ok(output) | Err(output)) = self.try_kubectl(arguments, "");
            eprintln!("---- {title}\n{output}");
        };
        show(
            "status",
            &[
                "get",
                "trainingjobs",
                "-o",
                r#"jsonpath={range .items[*]}{.metadata.name}: {.status}{"\n"}{end}"#,
            ],
        );
        show("pods", &["get", "pods", "-o", "wide"]);
        show("events", &["events"]);
        let logs =
            ["logs", "--prefix", "--all-containers", "--ignore-errors", "--tail=60", "--request-timeout=10s"];
        show("logs", &[&logs[..], &["-l", "muster.dev/job"]].concat());
        show(
            "operator",
            &[&logs[..], &["-n", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=muster"]].concat(),
        );
    }
}

impl Drop for Test {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report();
        }
        let delete = ["kubectl", "delete", "namespace", &self.namespace, "--wait=false"];
        let undo = self.undo.iter().rev().map(|words| words.iter().map(String::as_str).collect::<Vec<_>>());
        let steps = undo.chain([delete.to_vec()]);
        let failures: Vec<_> = steps.filter_map(|step| cluster::script("cluster", &step, "").err()).collect();
        assert!(failures.is_empty() || std::thread::panicking(), "cleaning up: {failures:?}");
    }
}
