//! Jobs whose ranks follow a shell script, and take their cues from the test through a shared folder.

use serde_json::Value;

use super::{Job, Manifest, Test, items, text, wait_until};

const PRELUDE: &str = r#"
note() { echo "$*" >>"/shared/$MUSTER_JOB.notes"; }
await() { until [ -e "/shared/$1" ]; do sleep 0.2; done; }
"#;

impl Test {
    /// A job of this bash script, in which `await FILE` waits for [`Test::write`] and `note TEXT` adds to [`Job::notes`].
    pub fn scripted(&self, name: &str, script: &str, spec: &str) -> Manifest {
        self.write(&format!("{name}.sh"), &format!("{PRELUDE}{script}"));
        let manifest = Manifest::new(
            name,
            &format!("{{command: [bash, /shared/{name}.sh], launcher: {{type: PerDevice}}}}"),
        );
        self.share(manifest.with(spec), "/shared")
    }
}

impl Job<'_> {
    /// What its ranks have noted, in order. Unlike their logs, notes outlive their pods.
    pub fn notes(&self) -> Vec<String> {
        let notes = std::fs::read_to_string(self.test.folder.join(format!("{}.notes", self.name)));
        notes.unwrap_or_default().lines().map(str::to_owned).collect()
    }

    /// Waits until this many notes start with `prefix`.
    #[track_caller]
    pub fn noted(&self, count: usize, prefix: &str) {
        wait_until(prefix, || self.notes().iter().filter(|note| note.starts_with(prefix)).count() >= count);
    }

    /// Waits until `status.message` holds these words, and gives the status.
    #[track_caller]
    pub fn says(&self, words: &str) -> Value {
        self.wait(words, |status| text(&status["message"]).contains(words))
    }

    /// Its failures as `reason replica charged|free`, then its restarts and disruptions.
    pub fn account(&self) -> (Vec<String>, u64, u64) {
        let status = self.status();
        let failures = items(&status["failures"]).iter().map(|failure| {
            let cost = if failure["charged"] == true { "charged" } else { "free" };
            format!("{} {} {cost}", text(&failure["reason"]), failure["replica"])
        });
        (failures.collect(), status["restarts"].as_u64().unwrap(), status["disruptions"].as_u64().unwrap())
    }

    /// Waits until no pod of it can hold a device, and it holds nothing else.
    #[track_caller]
    pub fn lets_go(&self) {
        let ended = |pod: &Value| ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]));
        wait_until("its pods to end", || self.pods().iter().all(ended));
        self.wait("it to hold nothing", |status| status["progress"]["held"].is_null());
    }
}
