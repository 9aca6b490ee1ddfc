//! A malformed job is refused at apply, or fails alone.

use crate::support::{Manifest, Test, cluster, items, text};

/// The complaint, from the API server or else from the operator.
fn complaint(test: &Test, name: &str, spec: &str) -> String {
    test.try_apply(Manifest::new(name, spec)).err().unwrap_or_else(|| {
        let job = test.job(name);
        let status = job.reaches("Failed");
        assert!(items(&status["conditions"]).iter().any(|condition| condition["reason"] == "InvalidSpec"));
        assert!(job.pods().is_empty());
        text(&status["message"]).to_owned()
    })
}

#[test]
fn a_refusal_names_the_field_and_the_fix() {
    let test = Test::start();
    let cases = [
        ("none", "replicas: 0", ["spec.replicas", "1"]),
        ("device", "resources: {limits: {nvidia.com/gpu: 1}}", ["resources", "accelerator"]),
        ("rank", "env: [{name: RANK, value: '0'}]", ["spec.env[0].name", "remove it"]),
        ("vague", "{command: [./train], accelerator: {type: GPU, count: 2}}", ["launcher", "PerDevice"]),
        ("typo", "podTemplate: {spec: {nodeSelectr: {a: b}}}", ["podTemplate", "nodeSelectr"]),
    ];
    for (name, spec, words) in cases {
        let complaint = complaint(&test, name, spec);
        assert!(words.iter().all(|word| complaint.contains(word)), "{spec}: {complaint}");
    }
}

#[test]
fn a_malformed_job_stops_no_other_even_after_a_restart() {
    let test = Test::alone();
    let malformed = "{command: ['true'], podTemplate: {spec: {containers: 7}}}";
    test.submit(Manifest::new("malformed", malformed)).reaches("Failed");
    test.submit(Manifest::new("before", "command: ['true']")).succeeds();

    cluster::restart_operator();

    test.submit(Manifest::new("after", "command: ['true']")).succeeds();
    assert_eq!(test.job("malformed").status()["phase"], "Failed");
}
