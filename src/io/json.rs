//! JSON as Python writes it: with `Infinity` and `NaN`, which real configs contain.

use std::borrow::Cow;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::input::Input;
use crate::common::error::{Error, ErrorKind, Result, ensure, error};
use crate::common::limits;

pub type Object = Map<String, Value>;

pub const BYTE_ORDER_MARK: char = '\u{feff}';

/// While in memory, a number that JSON lacks is a string of this mark and its name.
const MARK: char = '\u{fdd0}';

static STRING_OR_NON_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("a valid pattern"));
static MARKED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r#""{MARK}(-?Infinity|NaN)""#)).expect("a valid pattern"));

/// The text of a JSON file. `kind` is that of the error if it is not text.
pub fn read_text(path: &Path, kind: ErrorKind) -> Result<String> {
    let input = Input::at(path)?;
    ensure!(
        input.len() <= limits::JSON_BYTES,
        Limit,
        "{} is larger than the limit of {} bytes for a JSON file",
        path.display(),
        limits::JSON_BYTES
    );
    String::from_utf8(input.read(0, input.len() as usize)?).map_err(|error| {
        Error::new(kind, format_args!("it is not UTF-8 text ({error}); save it as UTF-8"))
            .within(path.display())
    })
}

pub fn read_object(path: &Path, kind: ErrorKind) -> Result<Object> {
    parse_object(&read_text(path, kind)?, kind).map_err(|error| error.within(path.display()))
}

/// Reads a file into a type that keeps little of it. Its entries are not counted, because a
/// tokenizer can have millions.
pub fn read<T: DeserializeOwned>(path: &Path, kind: ErrorKind) -> Result<T> {
    let text = read_text(path, kind)?;
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    // Marking is slow, and a search for "NaN" cannot rule it out, as every large vocabulary has
    // that token. So the text is marked only if parsing it as it is fails.
    let parsed =
        serde_json::from_str(text).or_else(|_| serde_json::from_str(&mark_non_finite(text)));
    parsed.map_err(|error| {
        let what = if error.is_eof() { "is cut short" } else { "is not valid" };
        let path = path.display();
        Error::new(kind, format_args!("{path} {what} ({error}); fetch or save it again"))
    })
}

pub fn parse_object(text: &str, kind: ErrorKind) -> Result<Object> {
    // Each entry follows one of these marks, and counting them is far quicker than parsing.
    ensure!(
        text.bytes().filter(|byte| b",[{".contains(byte)).count() <= limits::JSON_ENTRIES,
        Limit,
        "it has more entries than the limit of {} for a JSON file",
        limits::JSON_ENTRIES
    );
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    let text = mark_non_finite(text);
    serde_json::from_str(&text).map_err(|error| {
        if error.to_string().starts_with("recursion limit") {
            return error!(Limit, "it is nested past the limit of {} levels", limits::JSON_DEPTH);
        }
        Error::new(
            kind,
            format_args!("it is not a JSON object ({error}); repair it or fetch it again"),
        )
    })
}

fn mark_non_finite(text: &str) -> Cow<'_, str> {
    // Stepping over every string is slow, and few files need it.
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }
    STRING_OR_NON_FINITE.replace_all(text, |found: &Captures| match found.get(1) {
        Some(word) => format!("\"{MARK}{}\"", word.as_str()),
        None => found[0].to_owned(),
    })
}

/// Indented, with a final newline, as the Python tools write their configs.
pub fn to_text(object: &Object) -> String {
    let text = format!("{:#}\n", Value::Object(object.clone()));
    MARKED.replace_all(&text, "$1").into_owned()
}

/// A number, finite or not.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.strip_prefix(MARK)?.parse().ok())
}

/// A whole number that is not negative, however it is spelled (`8`, `8.0`).
pub fn count(value: &Value) -> Option<usize> {
    let number = value.as_f64()?;
    (number >= 0.0 && number.fract() == 0.0 && number <= limits::AXIS_LENGTH as f64)
        .then_some(number as usize)
}

/// Whether a field is null, false or empty, which is how an option that is not in use is saved.
pub fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

/// A value for a message, cut short if it is long.
pub fn show(value: &Value) -> String {
    let text = MARKED.replace_all(&value.to_string(), "$1").into_owned();
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
