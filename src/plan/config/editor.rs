//! A config that is being changed, with an account of each change.

use serde_json::Value;

use crate::catalog::comparison::say_the_same;
use crate::catalog::config::for_each_level;
use crate::common::error::printable;
use crate::common::names;
use crate::io::json::{self, Object};

#[derive(Default)]
pub struct Editor {
    pub fields: Object,
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

/// The value at a dotted path, or null.
pub fn value_at<'a>(fields: &'a Object, path: &str) -> &'a Value {
    let mut parts = path.split('.');
    let first = parts.next().and_then(|first| fields.get(first)).unwrap_or(&Value::Null);
    parts.fold(first, |value, part| &value[part])
}

impl Editor {
    /// Sets the field at a dotted path. `why` follows the change in the report.
    pub fn set(&mut self, path: &str, value: Value, why: &str) {
        if say_the_same(value_at(&self.fields, path), &value) {
            return;
        }
        let mut levels = names::parent(path).split('.').filter(|level| !level.is_empty());
        let nested = levels.try_fold(&mut self.fields, |fields, level| {
            fields.entry(level).or_insert_with(|| Object::new().into()).as_object_mut()
        });
        let Some(nested) = nested else { return };
        let start = format!("{path} = ");
        self.changes.retain(|change| !change.starts_with(&start));
        self.changes.push(printable(&format!("{start}{}{why}", json::show(&value))));
        nested.insert(names::leaf(path).into(), value);
    }

    /// The paths at which the top level and the text model's config state a field. If neither does,
    /// the field had its default, and the result is the path that it would have in the text model's
    /// config.
    pub fn places_of(&mut self, field: &str) -> Vec<String> {
        let (mut places, mut innermost) = (Vec::new(), String::new());
        for_each_level(&mut self.fields, "", &mut |level, fields| {
            innermost = names::join(level, field);
            places.extend(fields.contains_key(field).then(|| innermost.clone()));
        });
        if places.is_empty() { vec![innermost] } else { places }
    }
}
