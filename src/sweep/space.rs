//! A sweep's parameters: their checks, and the way between a trial's values and a point of the search.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::search::{self, Axis, Point};
use crate::api::Parameter;
use crate::plan::Findings;

/// The largest whole number that every reader of JSON takes exactly.
const MAX_MAGNITUDE: f64 = 9_007_199_254_740_991.0;
const MAX_KEY: usize = 128;
/// With more parameters than these have combinations, only some corners are checked.
const MAX_CORNERS: u64 = 64;

/// One trial's values, by key.
pub type Values = Map<String, Value>;

#[derive(Clone, Debug, Default)]
pub struct Space {
    pub axes: Vec<Axis>,
    /// In the same order, which is that of their keys.
    parameters: Vec<(String, Parameter)>,
}

impl Space {
    /// `given` is the job's own hyperparameters.
    pub fn new(parameters: &BTreeMap<String, Parameter>, given: &Value, findings: &mut Findings) -> Self {
        if parameters.is_empty() {
            findings.refuse("spec.parameters", "is empty: name a hyperparameter to vary");
        }
        let mut space = Self::default();
        for (key, parameter) in parameters {
            match check_key(key, parameters, given).and_then(|()| axis(parameter)) {
                Ok(axis) => {
                    space.axes.push(axis);
                    space.parameters.push((key.clone(), parameter.clone()));
                }
                Err(message) => findings.refuse(format!("spec.parameters.{key}"), message),
            }
        }
        space
    }

    pub fn values(&self, point: &Point) -> Values {
        let value = |((key, parameter), value): (&(String, Parameter), &f64)| {
            let value = match &parameter.values {
                Some(values) => values.get(*value as usize).cloned().unwrap_or_default(),
                // As Kubernetes would store it, so that a status reads back as it was written.
                None if value.fract() == 0.0 => (*value as i64).into(),
                None => (*value).into(),
            };
            (key.clone(), value)
        };
        self.parameters.iter().zip(point).map(value).collect()
    }

    pub fn point(&self, values: &Values) -> Option<Point> {
        let coordinate = |(key, parameter): &(String, Parameter)| match (&parameter.values, values.get(key)?)
        {
            (Some(choices), value) => {
                choices.iter().position(|choice| choice == value).map(|index| index as f64)
            }
            (None, value) => value.as_f64(),
        };
        self.parameters.iter().map(coordinate).collect()
    }

    /// The keys whose values keep a decimal point even when they are whole.
    pub fn floats(&self) -> impl Iterator<Item = &str> {
        let is_real = |parameter: &Parameter| match &parameter.values {
            Some(values) => values.iter().all(Value::is_number) && values.iter().any(Value::is_f64),
            None => parameter.integer != Some(true),
        };
        self.parameters.iter().filter(move |(_, parameter)| is_real(parameter)).map(|(key, _)| key.as_str())
    }

    /// The values as a program gets them: Kubernetes stores 0.0 as 0.
    pub fn with_points(&self, values: &Values) -> Values {
        let mut values = values.clone();
        for key in self.floats() {
            values.get_mut(key).into_iter().for_each(|value| *value = value.as_f64().into());
        }
        values
    }

    /// The combinations of each parameter's first and last value, and then each listed value once.
    pub fn corners(&self) -> Vec<Values> {
        let all = 1_u64.checked_shl(self.axes.len() as u32).unwrap_or(u64::MAX);
        let mut random = fastrand::Rng::with_seed(0);
        let patterns = (0..all.min(MAX_CORNERS)).map(|index| match index {
            _ if all <= MAX_CORNERS || index == 0 => index,
            1 => u64::MAX,
            _ => random.u64(..),
        });
        let end = |axis: &Axis, is_last: bool| match (*axis, axis.levels()) {
            (Axis::Range { max, .. }, None) if is_last => max,
            (Axis::Range { min, .. }, None) => min,
            (_, levels) => axis.level(if is_last { levels.unwrap_or(1) - 1 } else { 0 }),
        };
        let corner = |pattern: u64| {
            Point::from_iter(
                (0..).zip(&self.axes).map(|(bit, axis)| end(axis, pattern.wrapping_shr(bit) & 1 == 1)),
            )
        };
        let choices = |axis: &Axis| if let Axis::Choice(count) = axis { *count } else { 0 };
        let between = (1..self.axes.iter().map(choices).max().unwrap_or(0).saturating_sub(1)).map(|index| {
            let value = |axis: &Axis| if index < choices(axis) { index as f64 } else { end(axis, false) };
            Point::from_iter(self.axes.iter().map(value))
        });
        patterns.map(corner).chain(between).map(|point| self.values(&point)).collect()
    }

    /// About the most that one trial's values take as JSON.
    pub fn bytes(&self) -> usize {
        let drawn = Vec::from_iter((0..32).map(|seed| self.values(&search::random(&self.axes, &[], seed))));
        let longest = |(key, parameter): &(String, Parameter)| {
            let values =
                parameter.values.iter().flatten().chain(drawn.iter().filter_map(|values| values.get(key)));
            Value::from(&**key).to_string().len()
                + 2
                + values.map(|value| value.to_string().len()).max().unwrap_or(0)
        };
        self.parameters.iter().map(longest).sum()
    }
}

/// Whether a dotted key reaches into an object among the job's hyperparameters. Any other is a key as it stands.
pub fn is_nested(key: &str, given: &Value) -> bool {
    given.get(key).is_none() && key.split_once('.').is_some_and(|(first, _)| given[first].is_object())
}

fn check_key(key: &str, all: &BTreeMap<String, Parameter>, given: &Value) -> Result<(), &'static str> {
    // Each dot may be one more level of the trial's JSON.
    if key.len() > MAX_KEY {
        Err("the key is longer than 128 bytes: shorten it")
    } else if is_nested(key, given) && key.match_indices('.').any(|(dot, _)| all.contains_key(&key[..dot])) {
        Err("is within another parameter, which would replace it: keep one")
    } else {
        Ok(())
    }
}

fn axis(parameter: &Parameter) -> Result<Axis, &'static str> {
    let Parameter { values, min, max, log, integer, step } = parameter;
    let (min, max) = match (values, *min, *max) {
        (Some(_), None, None) if log.is_some() || integer.is_some() || step.is_some() => {
            return Err("log, integer and step are for a range: remove them, or give min and max");
        }
        (Some(values), None, None) => return choice(values),
        (Some(_), ..) => return Err("has both values and a range: keep one"),
        (None, Some(min), Some(max)) => (min, max),
        (None, ..) => return Err("needs values, or both min and max"),
    };
    let (log, is_whole) = (*log == Some(true), *integer == Some(true));
    let step = step.or(is_whole.then_some(1.0));
    if min >= max {
        Err("min must be less than max")
    } else if min.abs().max(max.abs()) > MAX_MAGNITUDE {
        Err("min and max must be within 9e15 of 0")
    } else if log && min <= 0.0 {
        Err("with log, min must be above 0")
    } else if log && (min < 1e-300 || max / min < 1.0 + 1e-9) {
        Err("with log, min must be further from 0 and from max")
    } else if step.is_some_and(|step| step <= 0.0 || step > max - min + step * 1e-9) {
        Err("step must be above 0, and at most the distance from min to max")
    } else if !is_whole && step.is_some_and(|step| step < min.abs().max(max.abs()) * 1e-10) {
        Err("step is too fine for these bounds: remove it")
    } else if is_whole && [min, max].into_iter().chain(step).any(|bound| bound.fract() != 0.0) {
        Err("with integer, min, max and step must be whole")
    } else {
        Ok(Axis::Range { min, max, log, step })
    }
}

fn choice(values: &[Value]) -> Result<Axis, &'static str> {
    if values.is_empty() {
        Err("values is empty: list some")
    } else if values.iter().any(Value::is_null) {
        Err("a value is null: write it in quotes if the program should get that word")
    } else if std::collections::HashSet::<&Value>::from_iter(values).len() < values.len() {
        Err("a value is listed twice: keep one, or sweep a seed to repeat trials")
    } else {
        Ok(Axis::Choice(values.len()))
    }
}
