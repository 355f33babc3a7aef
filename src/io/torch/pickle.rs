//! The part of Python's pickle format that a saved state dict uses, decoded as data.
//!
//! A pickle is a program for a stack machine. This one knows no functions: a call to one of torch's
//! few constructors becomes a description of a tensor, and any other global is refused. Values
//! refer to each other by index, so sharing costs nothing and nothing is recursive.
//!
//! No crate can do this job, which needs the place of each tensor in its file. `pytorch-reader` 0.23
//! and `anamnesis` 0.7 hand out values only as whole tensors, and do not say where those lie or which
//! share a storage. `candle-core` 0.11 is a whole tensor library, whose reader skips entries that it
//! does not understand. `serde-pickle` 1.2 lacks the persistent ids by which torch names storages.

use std::collections::HashMap;
use std::fmt::Display;

use crate::common::dtype::DType;
use crate::common::error::{Error, Result, bail, ensure, error};
use crate::common::limits;

const REMEDY: &str =
    "if you trust it, load it in Python and save it as safetensors, as save_pretrained does";
/// The longest key of a storage. Torch's are numbers.
const KEY_BYTES: usize = 64;

const STORAGES: [(&str, DType); 11] = [
    ("FloatStorage", DType::F32),
    ("HalfStorage", DType::F16),
    ("BFloat16Storage", DType::BF16),
    ("DoubleStorage", DType::F64),
    ("LongStorage", DType::I64),
    ("IntStorage", DType::I32),
    ("ShortStorage", DType::I16),
    ("CharStorage", DType::I8),
    ("ByteStorage", DType::U8),
    ("BoolStorage", DType::Bool),
    ("ComplexFloatStorage", DType::C64),
];
/// Newer types have no class of storage. Their tensors name the type, and view a storage of bytes.
const TYPES: [(&str, DType); 8] = [
    ("float8_e4m3fn", DType::F8E4M3),
    ("float8_e4m3fnuz", DType::F8E4M3Fnuz),
    ("float8_e5m2", DType::F8E5M2),
    ("float8_e5m2fnuz", DType::F8E5M2Fnuz),
    ("float8_e8m0fnu", DType::F8E8M0),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
];

pub struct StateDict<'a> {
    /// The named tensors, in order.
    pub views: Vec<(&'a str, View<'a>)>,
    /// The size of each storage in bytes, by its key.
    pub storages: HashMap<&'a str, u64>,
}

/// A tensor as a view of a storage, counted in elements.
pub struct View<'a> {
    pub storage: &'a str,
    pub dtype: DType,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Value<'a> {
    /// None, a boolean, or a number that is no count.
    Other,
    Count(usize),
    Text(&'a str),
    /// A range of `items`.
    Tuple(usize, usize),
    /// An index into `lists`, as is the next.
    Dict(usize),
    List(usize),
    Storage(&'a str, DType),
    /// With its arguments, a range of `items`.
    Tensor(usize, usize),
    StorageClass(DType),
    Type(DType),
    TensorClass,
    NewDict,
    NewTensor,
    NewParameter,
    /// Makes a tensor that has attributes.
    NewWithState,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    items: Vec<Value<'a>>,
    /// A dictionary is a list of keys and values in turn.
    lists: Vec<Vec<Value<'a>>>,
    storages: HashMap<&'a str, u64>,
}

pub fn truncated(why: impl Display) -> Error {
    error!(InvalidCheckpoint, "it is truncated or damaged ({why}); fetch or save it again")
}

fn damaged() -> Error {
    truncated("its pickle makes no sense")
}

pub fn check_len(len: u64) -> Result<()> {
    let limit = limits::PICKLE_BYTES;
    ensure!(len <= limit, Limit, "its pickle is past the limit of {limit} bytes");
    Ok(())
}

/// Lets `decode` read the pickles that a file of `len` bytes begins with. Nothing says how long they
/// are, so it gets more of the file for as long as it fails with no bytes left.
pub fn at_start<T>(
    len: u64,
    first_bytes: &dyn Fn(u64) -> Result<Vec<u8>>,
    decode: impl Fn(&mut &[u8]) -> Result<T>,
) -> Result<T> {
    let mut count = 1 << 16;
    loop {
        let start = first_bytes(len.min(count))?;
        let mut rest = &start[..];
        match decode(&mut rest) {
            Err(_) if rest.is_empty() && count < len => check_len(count + 1)?,
            outcome => return outcome,
        }
        count = limits::PICKLE_BYTES.min(count * 8);
    }
}

/// Decodes the pickle that `rest` begins with, and moves `rest` past what was read. So do the next two.
pub fn state_dict<'a>(rest: &mut &'a [u8]) -> Result<StateDict<'a>> {
    let (machine, Value::Dict(root)) = Machine::run(rest)? else {
        bail!(InvalidCheckpoint, "it is not a dictionary of tensors; {REMEDY}");
    };
    let entries = machine.lists[root].chunks(2).map(|entry| match *entry {
        [Value::Text(name), Value::Tensor(start, end)] => Ok((name, machine.view(start, end)?)),
        [Value::Text(name), _] => bail!(
            InvalidCheckpoint,
            "its entry {name} is no tensor; save a dictionary that holds only the tensors"
        ),
        _ => bail!(InvalidCheckpoint, "it has a key that is no name; {REMEDY}"),
    });
    Ok(StateDict { views: entries.collect::<Result<_>>()?, storages: machine.storages })
}

/// A list of strings.
pub fn texts<'a>(rest: &mut &'a [u8]) -> Result<Vec<&'a str>> {
    let (machine, Value::List(root)) = Machine::run(rest)? else { return Err(damaged()) };
    let text = |item: &Value<'a>| if let Value::Text(it) = item { Ok(*it) } else { Err(damaged()) };
    machine.lists[root].iter().map(text).collect()
}

pub fn skip(rest: &mut &[u8]) -> Result<()> {
    Machine::run(rest).map(drop)
}

fn global(module: &str, name: &str) -> Result<Value<'static>> {
    let find = |table: &[(&str, DType)]| table.iter().find(|it| it.0 == name).map(|it| it.1);
    let value = match (module, name) {
        ("collections", "OrderedDict") => Some(Value::NewDict),
        ("torch", "Tensor") => Some(Value::TensorClass),
        ("torch", _) => find(&STORAGES).map(Value::StorageClass).or(find(&TYPES).map(Value::Type)),
        ("torch.storage", "UntypedStorage") => Some(Value::StorageClass(DType::U8)),
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3") => {
            Some(Value::NewTensor)
        }
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => {
            Some(Value::NewParameter)
        }
        ("torch._tensor", "_rebuild_from_type_v2") => Some(Value::NewWithState),
        _ => None,
    };
    value.ok_or_else(|| {
        error!(
            Unsupported,
            "it refers to {module}.{name}, which is no part of plain tensors, and nothing in a pickle is run; {REMEDY}"
        )
    })
}

/// A little-endian number, unless it is too large.
fn count(bytes: &[u8]) -> Option<usize> {
    let push = |number: usize, byte: &u8| number.checked_mul(256)?.checked_add((*byte).into());
    bytes.iter().rev().try_fold(0, push)
}

impl<'a> Machine<'a> {
    fn run(rest: &mut &'a [u8]) -> Result<(Self, Value<'a>)> {
        let mut machine = Self { rest, ..Self::default() };
        let root = machine.steps();
        *rest = machine.rest;
        Ok((machine, root?))
    }

    fn steps(&mut self) -> Result<Value<'a>> {
        for _ in 0..limits::PICKLE_OPERATIONS {
            match self.take(1)?[0] {
                b'.' => return self.pop(),
                code => self.step(code)?,
            }
        }
        bail!(Limit, "its pickle is past the limit of {} operations", limits::PICKLE_OPERATIONS)
    }

    /// The comments give the names that Python's `pickletools` uses.
    fn step(&mut self, code: u8) -> Result<()> {
        let value = match code {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'N' | 0x88 | 0x89 => Value::Other,    // NONE, NEWTRUE, NEWFALSE
            b'K' => Value::Count(self.number(1)?), // BININT1
            b'M' => Value::Count(self.number(2)?), // BININT2
            b'J' => self.signed(4)?,               // BININT
            0x8a => self.number(1).and_then(|len| self.signed(len))?, // LONG1
            b'G' => self.take(8).map(|_| Value::Other)?, // BINFLOAT
            0x8c | b'U' => self.text(1)?,          // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => self.text(4)?,          // BINUNICODE, BINSTRING
            b'}' => Value::Dict(self.list(Vec::new())), // EMPTY_DICT
            b']' => Value::List(self.list(Vec::new())), // EMPTY_LIST
            b'a' => self.append(1)?,               // APPEND
            b'e' => self.marked().and_then(|count| self.append(count))?, // APPENDS
            b')' => self.tuple(0)?,                // EMPTY_TUPLE
            0x85..=0x87 => self.tuple(usize::from(code - 0x84))?, // TUPLE1 to TUPLE3
            b't' => self.marked().and_then(|count| self.tuple(count))?, // TUPLE
            b's' => self.set_items(2)?,            // SETITEM
            b'u' => self.marked().and_then(|count| self.set_items(count))?, // SETITEMS
            b'h' => self.recall(1)?,               // BINGET
            b'j' => self.recall(4)?,               // LONG_BINGET
            b'q' => self.number(1).and_then(|key| self.remember(key))?, // BINPUT
            b'r' => self.number(4).and_then(|key| self.remember(key))?, // LONG_BINPUT
            0x94 => self.remember(self.memo.len())?, // MEMOIZE
            b'c' => global(self.line()?, self.line()?)?, // GLOBAL
            b'(' => {
                // MARK
                self.marks.push(self.stack.len());
                return Ok(());
            }
            // STACK_GLOBAL
            0x93 => match (self.pop()?, self.pop()?) {
                (Value::Text(name), Value::Text(module)) => global(module, name)?,
                _ => return Err(damaged()),
            },
            b'Q' => self.storage()?, // BINPERSID
            b'R' => self.call()?,    // REDUCE
            // BUILD. A state dict's attributes hold its modules' versions.
            b'b' => match (self.pop()?, self.pop()?) {
                (_, dict @ Value::Dict(_)) => dict,
                _ => return Err(damaged()),
            },
            _ => bail!(
                InvalidCheckpoint,
                "its pickle has the operation {code:#04x}, which a dictionary of tensors does not; {REMEDY}"
            ),
        };
        self.stack.push(value);
        Ok(())
    }

    fn storage(&mut self) -> Result<Value<'a>> {
        // The legacy format adds a None, where torch 0.3 could describe a view of the storage.
        let ([kind, class, key, _, count] | [kind, class, key, _, count, Value::Other]) =
            *self.arguments()?
        else {
            return Err(damaged());
        };
        match (kind, class, key, count) {
            (
                Value::Text("storage"),
                Value::StorageClass(dtype),
                Value::Text(key),
                Value::Count(count),
            ) if key.len() <= KEY_BYTES => {
                let bytes = dtype.bytes_for(&[count]).ok_or_else(damaged)?;
                self.storages.entry(key).or_insert(bytes as u64);
                Ok(Value::Storage(key, dtype))
            }
            _ => Err(damaged()),
        }
    }

    fn call(&mut self) -> Result<Value<'a>> {
        let (Value::Tuple(start, end), function) = (self.pop()?, self.pop()?) else {
            return Err(damaged());
        };
        match (function, &self.items[start..end]) {
            (Value::NewDict, []) => Ok(Value::Dict(self.list(Vec::new()))),
            // Python 2 gives the entries as a list of pairs.
            (Value::NewDict, &[Value::List(pairs)]) => {
                let mut entries = Vec::new();
                for pair in std::mem::take(&mut self.lists[pairs]) {
                    match pair {
                        Value::List(at) if self.lists[at].len() == 2 => {
                            entries.extend(&self.lists[at])
                        }
                        _ => return Err(damaged()),
                    }
                }
                Ok(Value::Dict(self.list(entries)))
            }
            (Value::NewTensor, _) => Ok(Value::Tensor(start, end)),
            (Value::NewParameter, &[tensor, ..]) => Ok(tensor),
            (
                Value::NewWithState,
                &[Value::NewTensor, Value::TensorClass, Value::Tuple(start, end), _],
            ) => Ok(Value::Tensor(start, end)),
            _ => Err(damaged()),
        }
    }

    /// If there are too few bytes, none are left afterwards.
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let taken = self.rest.split_off(..len.min(self.rest.len()));
        taken.filter(|it| it.len() == len).ok_or_else(|| truncated("its pickle ends too early"))
    }

    fn number(&mut self, len: usize) -> Result<usize> {
        count(self.take(len)?).ok_or_else(damaged)
    }

    fn signed(&mut self, len: usize) -> Result<Value<'a>> {
        let bytes = self.take(len)?;
        let is_negative = bytes.last().is_some_and(|top| *top > 127);
        Ok(count(bytes).filter(|_| !is_negative).map_or(Value::Other, Value::Count))
    }

    fn text(&mut self, width: usize) -> Result<Value<'a>> {
        let len = self.number(width)?;
        str::from_utf8(self.take(len)?).map(Value::Text).map_err(|_| damaged())
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.rest.iter().position(|byte| *byte == b'\n').unwrap_or(self.rest.len());
        str::from_utf8(&self.take(len + 1)?[..len]).map_err(|_| damaged())
    }

    fn pop(&mut self) -> Result<Value<'a>> {
        self.stack.pop().ok_or_else(damaged)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Value<'a>>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(damaged)?;
        Ok(self.stack.drain(start..).collect())
    }

    /// How many values lie above the last mark, which it removes.
    fn marked(&mut self) -> Result<usize> {
        self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark)).ok_or_else(damaged)
    }

    fn arguments(&mut self) -> Result<&[Value<'a>]> {
        let Value::Tuple(start, end) = self.pop()? else { return Err(damaged()) };
        Ok(&self.items[start..end])
    }

    fn tuple(&mut self, count: usize) -> Result<Value<'a>> {
        let (start, items) = (self.items.len(), self.pop_many(count)?);
        self.items.extend(items);
        Ok(Value::Tuple(start, self.items.len()))
    }

    fn list(&mut self, items: Vec<Value<'a>>) -> usize {
        self.lists.push(items);
        self.lists.len() - 1
    }

    fn append(&mut self, count: usize) -> Result<Value<'a>> {
        let items = self.pop_many(count)?;
        let Value::List(at) = self.pop()? else { return Err(damaged()) };
        self.lists[at].extend(items);
        Ok(Value::List(at))
    }

    fn set_items(&mut self, count: usize) -> Result<Value<'a>> {
        let items = self.pop_many(count)?;
        let (Value::Dict(at), 0) = (self.pop()?, count % 2) else { return Err(damaged()) };
        self.lists[at].extend(items);
        Ok(Value::Dict(at))
    }

    fn remember(&mut self, key: usize) -> Result<Value<'a>> {
        let value = self.pop()?;
        self.memo.insert(key, value);
        Ok(value)
    }

    fn recall(&mut self, width: usize) -> Result<Value<'a>> {
        let key = self.number(width)?;
        self.memo.get(&key).copied().ok_or_else(damaged)
    }

    fn view(&self, start: usize, end: usize) -> Result<View<'a>> {
        let [Value::Storage(storage, dtype), Value::Count(offset), shape, strides, ref more @ ..] =
            self.items[start..end]
        else {
            return Err(damaged());
        };
        let dtype = match *more {
            [] | [_, _] => dtype,
            [_, _, Value::Type(own)] => own,
            // A further argument marks the values as negated or conjugated.
            [_, _, _, ..] => bail!(
                Unsupported,
                "it has a lazily negated or conjugated tensor; call resolve_neg() and resolve_conj() before saving"
            ),
            [_] => return Err(damaged()),
        };
        let (shape, strides) = (self.lengths(shape)?, self.lengths(strides)?);
        if shape.len() != strides.len() {
            return Err(damaged());
        }
        Ok(View { storage, dtype, offset, shape, strides })
    }

    fn lengths(&self, tuple: Value) -> Result<Vec<usize>> {
        let Value::Tuple(start, end) = tuple else { return Err(damaged()) };
        ensure!(
            end - start <= limits::AXES,
            Limit,
            "a tensor is past the limit of {} axes",
            limits::AXES
        );
        let length = |item: &Value| match item {
            Value::Count(length) => Ok(*length),
            _ => Err(damaged()),
        };
        self.items[start..end].iter().map(length).collect()
    }
}
