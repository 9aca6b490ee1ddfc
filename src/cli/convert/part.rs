//! A manifest that is taken apart as it is converted, so that whatever nobody takes is reported.

use std::cell::RefCell;
use std::rc::Rc;

use serde_json::Value;

use crate::plan::Problem;

/// What has changed or was dropped, by the field of the source.
pub type Notes = Rc<RefCell<Vec<Problem>>>;

/// A value of the source, and its path. When it is dropped, each field that is still in it gets a note.
pub struct Part {
    pub value: Value,
    path: String,
    notes: Notes,
}

impl Part {
    pub fn root(value: Value, notes: &Notes) -> Self {
        Self { value, path: String::new(), notes: notes.clone() }
    }

    pub fn exists(&self) -> bool {
        !self.value.is_null()
    }

    fn path_of(&self, key: &str) -> String {
        format!("{}.{key}", self.path).trim_matches('.').into()
    }

    /// The names of the fields that are left.
    pub fn keys(&self) -> Vec<String> {
        self.value.as_object().into_iter().flat_map(|fields| fields.keys().cloned()).collect()
    }

    /// Removes a field. Null if there is none.
    pub fn take(&mut self, key: &str) -> Value {
        self.value.as_object_mut().and_then(|fields| fields.remove(key)).unwrap_or_default()
    }

    /// Removes a field, to take it apart in turn.
    pub fn part(&mut self, key: &str) -> Self {
        Self { value: self.take(key), path: self.path_of(key), notes: self.notes.clone() }
    }

    /// Removes a list, and gives its items. Anything but a list stays.
    pub fn list(&mut self, key: &str) -> Vec<Self> {
        let Some(items) = self.value[key].as_array().cloned() else { return Vec::new() };
        self.take(key);
        let item = |(index, value)| Self {
            value,
            path: format!("{}[{index}]", self.path_of(key)),
            notes: self.notes.clone(),
        };
        items.into_iter().enumerate().map(item).collect()
    }

    /// Removes a whole number, which may be in quotes. Anything else stays.
    pub fn number(&mut self, key: &str) -> Option<u64> {
        let number = self.value[key].as_u64().or_else(|| self.value[key].as_str()?.parse().ok())?;
        self.take(key);
        Some(number)
    }

    /// All that is left, which carries over as it is.
    pub fn rest(mut self) -> Value {
        self.value.take()
    }

    /// An empty key means this part itself.
    pub fn note(&self, key: &str, message: impl Into<String>) {
        self.notes.borrow_mut().push(Problem { field: self.path_of(key), message: message.into() });
    }

    /// Drops a field, if it is there, and says why.
    pub fn skip(&mut self, key: &str, why: &str) {
        if !self.take(key).is_null() {
            self.note(key, format!("is left out: {why}"));
        }
    }

    /// Drops all of it, and says why.
    pub fn discard(self, why: &str) {
        self.note("", format!("is left out: {why}"));
        self.rest();
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        const WHY: &str = "is left out: a TrainingJob has nothing like it";
        match &self.value {
            Value::Null => {}
            Value::Object(fields) => fields.keys().for_each(|key| self.note(key, WHY)),
            _ => self.note("", WHY),
        }
    }
}
