//! How hyperparameters are computed and written.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::choice::choice;

/// A hyperparameter computed from others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct DerivedHyperparameter {
    /// The key to add.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// A Jinja expression. It sees earlier hyperparameters, with `-` read as `_`, and `job`, `run`,
    /// `replicas`, `devices` and `processes`.
    #[schemars(length(min = 1, max = 2048))]
    pub expression: String,
}

/// How hyperparameters become arguments.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct HyperparameterFormat {
    /// Flags (the default) gives `--lr 0.1`, Equals `--lr=0.1`, and Hydra and KeyValue `lr=0.1`. Only
    /// Hydra quotes text. None passes no arguments.
    pub style: Option<Style>,
    /// Words gives `--x 1 2`, JSON `--x [1,2]`, Comma `--x 1,2` and Repeat `--x 1 --x 2`. Default: Words
    /// for Flags, JSON for the others. Nested lists are always JSON.
    pub lists: Option<ListForm>,
    /// Keys that are bare flags: present when true, absent when false.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub switches: Vec<String>,
    /// Keys that are not passed as arguments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub omit: Vec<String>,
    /// Keys that go before the sorted rest, in this order. Default: config, config_file and config-file.
    #[schemars(length(max = 1000))]
    pub first: Option<Vec<String>>,
    /// Keys whose whole numbers keep a point. Kubernetes stores 0.0 as 0, which a type check may refuse.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub floats: Vec<String>,
}

choice! {
    /// The syntax of one hyperparameter.
    Style {
        /// `--lr 0.1`
        Flags,
        /// `--lr=0.1`
        Equals,
        /// `lr=0.1`, with text in Hydra's quotes
        Hydra,
        /// `lr=0.1`, with text as it is
        KeyValue,
        /// No argument.
        None,
    }
}

choice! {
    /// The syntax of a list.
    ListForm {
        /// `--x 1 2`
        Words,
        /// `--x [1,2]`
        JSON,
        /// `--x 1,2`
        Comma,
        /// `--x 1 --x 2`
        Repeat,
    }
}
