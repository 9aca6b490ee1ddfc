//! A property of every reader: after an odd or huge number, a value is right or absent, and never an earlier one.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{Named, Posts, Replica};
use crate::protocol::{Metrics, Pattern, Sample, Track, number};

/// No generated text means this, so it shows if it stays.
const EARLIER: &str = "0.123456789";

/// A text, and the number that it must be read as. With none, it must be read as nothing.
fn written() -> impl Strategy<Value = (String, Option<f64>)> {
    let exact = |text: String| (text.clone(), text.replace('_', "").parse().ok());
    let nothing = [
        "null",
        "None",
        "N/A",
        "<NA>",
        "--",
        "********",
        "overflow",
        "∞",
        "−0.5",
        "0x1p3",
        "1.2M",
        "1.#INF",
        "1D+10",
        "1.0×10^5",
        "2**10",
        "1e",
        "1.2.3",
        "1+2j",
    ];
    prop_oneof![
        (prop::num::f64::ANY, 0..40_usize)
            .prop_map(move |(value, digits)| exact(format!("{value:.digits$}"))),
        prop::num::f64::ANY.prop_map(move |value| exact(format!("{value:E}"))),
        r"[-+]?([1-9][0-9]{0,400}|[1-9]\.|0?\.[0-9]{1,8})(e[-+]?[0-9]{1,4})?".prop_map(exact),
        "[1-9](_[0-9]{3}){1,12}".prop_map(exact),
        "[-+]?(nan|NaN|NAN|inf|Inf|INF|infinity|Infinity)".prop_map(exact),
        select(nothing.to_vec()).prop_map(|text| (text.into(), None)),
    ]
}

fn tracking(pattern: Option<&str>) -> Replica {
    let patterns = pattern.map(|pattern| Pattern { name: "val_loss".into(), pattern: pattern.into() });
    let track = Track { name: Some("val_loss".into()), ..Track::default() };
    Replica::with(Metrics { patterns: Vec::from_iter(patterns), track, ..Metrics::default() }, false)
}

/// Reports the earlier value and then the text, both in one start and across a restart.
fn check(
    pattern: Option<&str>,
    (text, expected): &(String, Option<f64>),
    report: impl Fn(&mut Replica, &str),
) -> Result<(), TestCaseError> {
    let mut same = tracking(pattern);
    report(&mut same, EARLIER);
    let earlier = same.sample();
    prop_assert_eq!(&earlier.metrics["val_loss"], EARLIER);
    for replica in [&mut same, &mut tracking(pattern)] {
        report(replica, text);
        let sample = Sample::decode(&replica.sample().encode(4096)).unwrap().after(&earlier);
        let found = number(&sample.metrics["val_loss"]);
        prop_assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{}", text);
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn in_a_line(written in written(), format in select(vec![
        "val_loss @\n",
        "step 5/9 | val_loss: @ | lr 0.1\n",
        "val_loss=@, acc=0.5\n",
        "{\"step\": 5, \"val_loss\": @}\n",
        "{'val_loss': '@', 'epoch': '1'}\n",
        "val_loss: tensor(@, device='cuda:0')\n",
        "\rtrain:  50%|█▎   | 5/10 [00:42<05:08,  2.86it/s, val_loss=@]",
    ])) {
        check(None, &written, |replica, text| drop(replica.write(0, &format.replace('@', text))))?;
    }

    #[test]
    fn through_a_pattern_that_takes_any_word(written in written()) {
        check(Some(r"cost is (\S+)"), &written, |replica, text| drop(replica.print(&format!("cost is {text}"))))?;
    }

    #[test]
    fn through_a_pattern_that_takes_only_digits(
        written in written().prop_filter("a number", |(text, value)| value.is_some() || text == "null" || text == "None"),
    ) {
        check(Some(r"cost is ([\d.]+)"), &written, |replica, text| drop(replica.print(&format!("cost is {text}"))))?;
    }

    #[test]
    fn in_the_metrics_file(written in written(), format in select(vec!["@", "\"@\""])) {
        check(None, &written, |replica, text| {
            let line = format!("{{\"step\": 5, \"val_loss\": {}, \"top\": [NaN]}}\n", format.replace('@', text));
            replica.take(Named::default().read_json(&line).unwrap(), 0);
        })?;
    }

    #[test]
    fn in_a_post(written in written(), is_bare in any::<bool>()) {
        check(None, &written, |replica, text| {
            let post = json!({"trainerStatus": {"metrics": [{"name": "val_loss", "value": "@"}]}}).to_string();
            let body = post.replace(if is_bare { "\"@\"" } else { "@" }, text);
            replica.take(Posts::default().read(body.as_bytes(), false).unwrap(), 0);
        })?;
    }

    #[test]
    fn as_a_step((text, value) in written(), is_file in any::<bool>()) {
        prop_assume!(!is_file || text != "null");
        let mut replica = Replica::new();
        for step in ["123456789", &text] {
            match is_file {
                true => replica.take(Named::default().read_json(&format!("{{\"step\": {step}}}")).unwrap(), 0),
                false => drop(replica.print(&format!("step: {step} loss: 0.5"))),
            }
        }
        let found = replica.sample().step.map(|step| step as f64);
        prop_assert!(found.is_none() || found == value, "{text}: {found:?}");
    }
}
