//! The part of Python's pickle format that a saved state dict uses, decoded as data.
//!
//! A pickle is a program for a stack machine. This one knows no functions: a call to one of torch's
//! few constructors becomes a description of a tensor, and any other global is refused. Values
//! refer to each other by index, so sharing costs nothing and nothing is recursive.

use std::collections::HashMap;

use crate::common::dtype::DType;
use crate::common::error::{Error, Result, bail, ensure, error};
use crate::common::limits;

const STORAGES: [(&str, DType); 10] = [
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
];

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
    /// None, a boolean or a negative number.
    Other,
    Count(usize),
    Text(&'a str),
    /// A range of `items`.
    Tuple(usize, usize),
    Dict(usize),
    Storage(&'a str, DType),
    /// With its arguments, a range of `items`.
    Tensor(usize, usize),
    StorageClass(DType),
    NewDict,
    NewTensor,
    NewParameter,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    items: Vec<Value<'a>>,
    /// Of each, keys and values in turn.
    dicts: Vec<Vec<Value<'a>>>,
}

fn damaged() -> Error {
    error!(InvalidAdapter, "its pickle is damaged; fetch or save it again")
}

/// The named tensors of a state dict, in order.
pub fn state_dict(pickle: &[u8]) -> Result<Vec<(&str, View<'_>)>> {
    let mut machine = Machine { rest: pickle, ..Machine::default() };
    let remedy = "save the adapter with save_pretrained";
    let Value::Dict(root) = machine.run()? else {
        bail!(InvalidAdapter, "it is not a dictionary of tensors; {remedy}");
    };
    let entries = machine.dicts[root].chunks(2).map(|entry| match *entry {
        [Value::Text(name), Value::Tensor(start, end)] => Ok((name, machine.view(start, end)?)),
        [Value::Text(name), _] => bail!(InvalidAdapter, "its entry {name} is no tensor; {remedy}"),
        _ => bail!(InvalidAdapter, "it has a key that is no name; {remedy}"),
    });
    entries.collect()
}

fn global(module: &str, name: &str) -> Result<Value<'static>> {
    let storage = STORAGES.iter().find(|(class, _)| (module, name) == ("torch", class));
    Ok(match (module, name, storage) {
        (.., Some((_, dtype))) => Value::StorageClass(*dtype),
        ("collections", "OrderedDict", _) => Value::NewDict,
        ("torch._utils", "_rebuild_tensor_v2", _) => Value::NewTensor,
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state", _) => {
            Value::NewParameter
        }
        _ => bail!(
            Unsupported,
            "it refers to {module}.{name}, which is no part of plain tensors, and nothing in a pickle is run; if you trust the file, save it again as safetensors"
        ),
    })
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<Value<'a>> {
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
            0x8c => self.text(1)?,                 // SHORT_BINUNICODE
            b'X' => self.text(4)?,                 // BINUNICODE
            b'}' => self.dict(),                   // EMPTY_DICT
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
            // BINPERSID
            b'Q' => match *self.arguments()? {
                [Value::Text("storage"), Value::StorageClass(dtype), Value::Text(key), _, _] => {
                    Value::Storage(key, dtype)
                }
                _ => return Err(damaged()),
            },
            // REDUCE
            b'R' => match (self.pop()?, self.pop()?) {
                (Value::Tuple(start, end), Value::NewDict) if start == end => self.dict(),
                (Value::Tuple(start, end), Value::NewTensor) => Value::Tensor(start, end),
                (Value::Tuple(start, end), Value::NewParameter) if start < end => self.items[start],
                _ => return Err(damaged()),
            },
            // BUILD. A state dict's attributes hold its modules' versions.
            b'b' => match (self.pop()?, self.pop()?) {
                (_, dict @ Value::Dict(_)) => dict,
                _ => return Err(damaged()),
            },
            _ => bail!(
                InvalidAdapter,
                "its pickle has the operation {code:#04x}, which a dictionary of tensors does not; save the adapter with save_pretrained"
            ),
        };
        self.stack.push(value);
        Ok(())
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(damaged)
    }

    fn number(&mut self, len: usize) -> Result<usize> {
        let push = |number: usize, byte: &u8| number.checked_mul(256)?.checked_add((*byte).into());
        self.take(len)?.iter().rev().try_fold(0, push).ok_or_else(damaged)
    }

    fn signed(&mut self, len: usize) -> Result<Value<'a>> {
        let is_negative = self.rest.get(..len).and_then(<[u8]>::last).is_some_and(|top| *top > 127);
        self.number(len).map(|count| if is_negative { Value::Other } else { Value::Count(count) })
    }

    fn text(&mut self, width: usize) -> Result<Value<'a>> {
        let len = self.number(width)?;
        str::from_utf8(self.take(len)?).map(Value::Text).map_err(|_| damaged())
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.rest.iter().position(|byte| *byte == b'\n').ok_or_else(damaged)?;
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

    fn dict(&mut self) -> Value<'a> {
        self.dicts.push(Vec::new());
        Value::Dict(self.dicts.len() - 1)
    }

    fn set_items(&mut self, count: usize) -> Result<Value<'a>> {
        let items = self.pop_many(count)?;
        let (Value::Dict(at), 0) = (self.pop()?, count % 2) else { return Err(damaged()) };
        self.dicts[at].extend(items);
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
        let arguments = &self.items[start..end];
        // A seventh argument would mark the values as negated or conjugated.
        ensure!(
            arguments.len() != 7,
            Unsupported,
            "it has a lazily negated tensor; call resolve_neg() before saving"
        );
        let [Value::Storage(storage, dtype), Value::Count(offset), shape, strides, _, _] =
            *arguments
        else {
            return Err(damaged());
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
