//! Whatever the value, the real argparse and the real Hydra read exactly it, with the agent and without.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::support::{Manifest, Test};

/// What a shell, the kubelet, a template, YAML, argparse or Hydra would take for syntax.
const PIECES: [&str; 46] = [
    "'",
    "\"",
    "\\",
    "\\\\",
    " ",
    "\n",
    "\r",
    "\t",
    "$",
    "$$",
    "$(RANK)",
    "$$(RANK)",
    "$(",
    ")",
    "${x}",
    "${",
    "}",
    "{{rank}}",
    "{%",
    "`",
    "-",
    "--x",
    "-1",
    "=",
    ",",
    ":",
    "[",
    "]",
    "#",
    "*",
    "?",
    "@",
    "%s",
    "~",
    "null",
    "true",
    "007",
    "1e3",
    "a",
    "é",
    "日本語",
    "שלום",
    "🙂",
    "\u{1b}[0m",
    "\u{2028}",
    "\u{feff}",
];

fn text(random: &mut Rng) -> String {
    (0..random.usize(1..6)).map(|_| random.choice(PIECES).unwrap()).collect()
}

fn float(random: &mut Rng) -> f64 {
    std::iter::repeat_with(|| f64::from_bits(random.u64(..))).find(|float| float.is_finite()).unwrap()
}

/// A key says how the script is to parse its value.
fn values(form: &str) -> Map<String, Value> {
    let mut random = Rng::with_seed(7);
    let fixed = json!({
        "empty": "", "largest": i64::MAX, "smallest": i64::MIN, "odd": (1_i64 << 53) + 1, "tiny": 5e-324,
        "huge": f64::MAX, "whole": 32.0, "yes": true, "no": false, "nested": [[1, 2.5], ["a"], []],
        "list-of-numbers": [-1, 0, 64], "list-of-floats": [-1e-7, 0.5], "list-of-booleans": [true, false],
    });
    let mut values = fixed.as_object().unwrap().clone();
    let strings =
        Vec::from_iter(PIECES.map(String::from).into_iter().chain((0..150).map(|_| text(&mut random))));
    values.extend(strings.iter().enumerate().map(|(index, string)| (format!("text{index}"), json!(string))));
    // These two forms refuse an item that they could not keep apart.
    let fits =
        |item: &&String| !(form == "Words" && item.starts_with('-') || form == "Comma" && item.contains(','));
    values.insert("list-of-strings".into(), strings.iter().filter(fits).cloned().collect());
    for index in 0..20 {
        values.insert(format!("float{index}"), json!(float(&mut random)));
        values.insert(format!("integer{index}"), json!(random.i64(..)));
        let inner = json!([{"name": text(&mut random), "rate": random.f64()}]);
        values.insert(format!("object{index}"), json!({"text": text(&mut random), "deep": {"inner": inner}}));
    }
    values.extend([("switch-on".into(), json!(true)), ("switch-off".into(), json!(false))]);
    values
}

/// `forms` tell the script how to parse: a list form of argparse, `Hydra` or `None`.
fn arrive_exactly(style: &str, forms: &[&str]) {
    let test = Test::start();
    test.write("receive.py", include_str!("receive.py"));
    let manifest = test
        .share(Manifest::new("values", "command: [python, receive.py]").environment("torch"), "/workspace");
    let mut jobs = Vec::new();
    for &form in forms {
        let values = values(form);
        let count = values.len();
        test.write(form, &json!(values).to_string());
        let (hyperparameters, format) = match form {
            // Hydra wants a `+` on a key that its configuration lacks.
            "Hydra" => (
                values.into_iter().map(|(key, value)| (format!("+{key}"), value)).collect(),
                json!({"style": style}),
            ),
            "None" => (values, json!({"style": style})),
            lists => {
                (values, json!({"style": style, "lists": lists, "switches": ["switch-on", "switch-off"]}))
            }
        };
        for agent in [true, false] {
            let mut manifest = manifest.clone().named(&format!("{}-{agent}", form.to_lowercase()));
            let spec = &mut manifest.0["spec"];
            spec["env"] = json!([{"name": "FORM", "value": form}, {"name": "EXPECTED", "value": form}]);
            spec["launcher"] = json!({"agent": agent});
            spec["hyperparameters"] = json!(hyperparameters);
            spec["hyperparameterFormat"] = format.clone();
            jobs.push((test.submit(manifest), count));
        }
    }
    for (job, count) in jobs {
        assert_eq!(job.succeeds().printed("received "), [format!("{count} wrong {{}}")], "{}", job.name);
    }
}

#[test]
fn flags_reach_argparse() {
    arrive_exactly("Flags", &["Words", "Repeat"]);
}

#[test]
fn equals_reach_argparse() {
    arrive_exactly("Equals", &["JSON", "Comma"]);
}

#[test]
fn overrides_reach_hydra() {
    arrive_exactly("Hydra", &["Hydra"]);
}

#[test]
fn the_variable_holds_them_all() {
    arrive_exactly("None", &["None"]);
}
