//! muster's variables for a job, and how they give way to the user's.

use k8s_openapi::api::core::v1::EnvVar;

use crate::protocol::{Text, Variable, references};

/// Variables in the order that they are set.
#[derive(Clone, Debug, Default)]
pub struct Variables(Vec<Entry>);

#[derive(Clone, Debug)]
struct Entry {
    variable: Variable,
    /// Whether the value means anything in a pod spec, before the gang has met.
    fits_pod: bool,
}

impl Variables {
    /// A fixed value.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.text(name, Text::literal(value));
    }

    /// A template, which the pod spec shows and the agent refines for each process.
    pub fn compute(&mut self, name: &str, template: impl Into<String>) {
        self.text(name, Text::template(template));
    }

    pub fn text(&mut self, name: &str, value: Text) {
        self.add(Variable::new(name, value), true);
    }

    /// A value that gives way to the image's or to one from `envFrom`.
    pub fn suggest(&mut self, name: &str, value: Text) {
        self.add(Variable { fallback: true, ..Variable::new(name, value) }, true);
    }

    /// A value that only the agent can give.
    pub fn defer(&mut self, name: &str, value: Text) {
        self.add(Variable::new(name, value), false);
    }

    /// A suggestion that only the agent can make.
    pub fn defer_suggestion(&mut self, name: &str, value: Text) {
        self.add(Variable { fallback: true, ..Variable::new(name, value) }, false);
    }

    /// A deferred suggestion that is left out if `rival` is set, for a program that refuses to have both.
    pub fn defer_suggestion_unless(&mut self, name: &str, value: Text, rival: String) {
        self.add(Variable { fallback: true, unless: Some(rival), ..Variable::new(name, value) }, false);
    }

    fn add(&mut self, variable: Variable, fits_pod: bool) {
        self.0.push(Entry { variable, fits_pod });
    }

    /// Adds variables, which replace any of the same name.
    pub fn extend(&mut self, more: Self) {
        self.0.retain(|entry| more.0.iter().all(|later| later.variable.name != entry.variable.name));
        self.0.extend(more.0);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|entry| entry.variable.name != name);
    }

    /// What goes in the pod spec, and what the agent sets for each process.
    pub fn split(mut self, user: &[EnvVar], agent: bool) -> (Vec<Variable>, Vec<Variable>) {
        self.0.retain(|entry| user.iter().all(|given| given.name != entry.variable.name));
        let (mut in_pod, mut per_process) = (Vec::new(), Vec::new());
        for Entry { variable, fits_pod } in self.0 {
            // In the pod spec, a suggestion would override the image's value and `envFrom`.
            let shown = fits_pod && !(agent && variable.fallback);
            if shown {
                in_pod.push(Variable { fallback: false, ..variable.clone() });
            }
            if agent && !(shown && matches!(variable.value, Text::Literal(_))) {
                per_process.push(variable);
            }
        }
        if agent {
            let referring = user.iter().filter_map(|given| Some((&given.name, given.value.as_ref()?)));
            let referring = referring.filter(|(_, value)| !references(value).is_empty());
            per_process.extend(referring.map(|(name, value)| Variable::new(name, Text::user(value))));
        }
        (in_pod, per_process)
    }
}
