//! The metadata of a GGUF file. A value is kept as its bytes, so it is written back exactly, in its
//! own type, even if it is a token that is not UTF-8.

use std::fmt;
use std::sync::Arc;

use serde_json::Value as Json;

use crate::io::json::Object;

pub const ARCHITECTURE: &str = "general.architecture";

/// The numbers by which a file gives the type of a value.
pub mod types {
    pub const U16: u32 = 2;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;

    /// The bytes of one value, for the types that have a fixed size.
    pub fn size(id: u32) -> Option<usize> {
        match id {
            0 | 1 | BOOL => Some(1),
            U16 | 3 => Some(2),
            U32 | I32 | F32 => Some(4),
            10..=12 => Some(8),
            _ => None,
        }
    }
}

/// An array starts with the type of its items and their number.
const ARRAY_START: usize = 12;
/// Longer arrays, which are the tokenizer's, are left out of the JSON.
const SHOWN_ITEMS: usize = 1024;

/// A value whose bytes are known to be well formed for its type.
#[derive(Clone, PartialEq)]
pub struct Value {
    pub(super) type_id: u32,
    pub(super) bytes: Arc<[u8]>,
}

impl Value {
    fn new(type_id: u32, bytes: &[u8]) -> Self {
        Self { type_id, bytes: bytes.into() }
    }

    pub fn of_u32(number: u32) -> Self {
        Self::new(types::U32, &number.to_le_bytes())
    }

    pub fn of_i32(number: i32) -> Self {
        Self::new(types::I32, &number.to_le_bytes())
    }

    pub fn of_f32(number: f32) -> Self {
        Self::new(types::F32, &number.to_le_bytes())
    }

    pub fn of_bool(flag: bool) -> Self {
        Self::new(types::BOOL, &[flag.into()])
    }

    pub fn of_text(text: &str) -> Self {
        Self::new(types::STRING, &[&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
    }

    /// An array of values that all have the type `item_type`.
    pub fn of_items(item_type: u32, items: &[Self]) -> Self {
        let mut bytes = item_type.to_le_bytes().to_vec();
        bytes.extend((items.len() as u64).to_le_bytes());
        for item in items {
            debug_assert_eq!(item.type_id, item_type);
            bytes.extend_from_slice(&item.bytes);
        }
        Self::new(types::ARRAY, &bytes)
    }

    /// The bytes of a string.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        (self.type_id == types::STRING).then(|| &self.bytes[8..])
    }

    pub fn as_text(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// An integer of any width that is not negative.
    pub fn as_count(&self) -> Option<u64> {
        self.to_json()?.as_u64()
    }

    /// The items of an array of this type, which must not be that of arrays.
    pub fn items(&self, item_type: u32) -> Option<impl ExactSizeIterator<Item = Self>> {
        let (_, count) =
            self.array().filter(|(own, _)| *own == item_type && *own != types::ARRAY)?;
        let mut rest = &self.bytes[ARRAY_START..];
        Some((0..count).map(move |_| {
            let of_string = || 8 + rest.first_chunk().map_or(0, |it| u64::from_le_bytes(*it));
            let item;
            (item, rest) =
                rest.split_at(types::size(item_type).unwrap_or_else(|| of_string() as _));
            Self::new(item_type, item)
        }))
    }

    /// The type and the number of an array's items.
    fn array(&self) -> Option<(u32, usize)> {
        let (item_type, rest) = self.bytes.split_first_chunk()?;
        let count = u64::from_le_bytes(*rest.first_chunk()?) as usize;
        (self.type_id == types::ARRAY).then_some((u32::from_le_bytes(*item_type), count))
    }

    /// `None` for an array that is long or nested.
    pub fn to_json(&self) -> Option<Json> {
        macro_rules! number {
            ($type:ty) => {
                <$type>::from_le_bytes(*self.bytes.first_chunk()?).into()
            };
        }
        Some(match self.type_id {
            0 => number!(u8),
            1 => number!(i8),
            types::U16 => number!(u16),
            3 => number!(i16),
            types::U32 => number!(u32),
            types::I32 => number!(i32),
            types::F32 => number!(f32),
            types::BOOL => (self.bytes[0] != 0).into(),
            types::STRING => String::from_utf8_lossy(self.as_bytes()?).into(),
            10 => number!(u64),
            11 => number!(i64),
            12 => number!(f64),
            _ => {
                let (item_type, _) = self.array().filter(|(_, count)| *count <= SHOWN_ITEMS)?;
                self.items(item_type)?.filter_map(|item| item.to_json()).collect()
            }
        })
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of type {}", self.bytes.len(), self.type_id)
    }
}

/// Keys and their values, in the order of the file. A copy shares the values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub(super) Vec<(String, Value)>);

impl Metadata {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_text()
    }

    pub fn count(&self, key: &str) -> Option<u64> {
        self.get(key)?.as_count()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    /// A key keeps its place, and a new one goes last. Returns whether anything changed.
    pub fn set(&mut self, key: &str, value: Value) -> bool {
        match self.0.iter_mut().find(|(own, _)| own == key) {
            Some((_, own)) if *own == value => return false,
            Some((_, own)) => *own = value,
            None => self.0.push((key.into(), value)),
        }
        true
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|(key, _)| keeps(key));
    }

    /// Everything but the long arrays.
    pub fn to_json(&self) -> Object {
        self.0.iter().filter_map(|(key, value)| Some((key.clone(), value.to_json()?))).collect()
    }
}
