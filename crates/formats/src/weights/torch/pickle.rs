//! Parses pickle protocols 2 to 5 into an inert graph.
//!
//! A call is recorded and never made. Containers live in one flat list and refer to each other by index, so sharing
//! copies nothing and neither cycles nor depth matter here. Strings borrow from the file. Every opcode therefore adds
//! a bounded amount of memory, and the opcodes are counted.

use std::cell::Cell;
use std::collections::HashMap;

use crate::weights::truncated;
use crate::{Error, Result};

const MAX_OPCODES: usize = 1 << 23;
/// Containers and memo entries together. A tensor takes about fifteen.
const MAX_OBJECTS: usize = 1 << 21;
/// Longer strings are never keys or names.
const MAX_TEXT_BYTES: usize = 1024;

/// Opcodes, under the names that Python's `pickletools` gives them.
pub(in crate::weights) mod op {
    macro_rules! opcodes {
        ($($name:ident = $code:literal),* $(,)?) => { $(pub const $name: u8 = $code;)* };
    }
    opcodes! {
        MARK = b'(', STOP = b'.', POP = b'0', POP_MARK = b'1', DUP = b'2', PROTO = 0x80, FRAME = 0x95,
        NONE = b'N', NEWTRUE = 0x88, NEWFALSE = 0x89, BINFLOAT = b'G',
        INT = b'I', LONG = b'L', BININT = b'J', BININT1 = b'K', BININT2 = b'M', LONG1 = 0x8a, LONG4 = 0x8b,
        SHORT_BINSTRING = b'U', BINSTRING = b'T', SHORT_BINUNICODE = 0x8c, BINUNICODE = b'X', BINUNICODE8 = 0x8d,
        SHORT_BINBYTES = b'C', BINBYTES = b'B', BINBYTES8 = 0x8e, BYTEARRAY8 = 0x96,
        EMPTY_TUPLE = b')', TUPLE = b't', TUPLE1 = 0x85, TUPLE3 = 0x87,
        EMPTY_LIST = b']', LIST = b'l', APPEND = b'a', APPENDS = b'e',
        EMPTY_DICT = b'}', DICT = b'd', SETITEM = b's', SETITEMS = b'u',
        EMPTY_SET = 0x8f, ADDITEMS = 0x90, FROZENSET = 0x91,
        BINPUT = b'q', LONG_BINPUT = b'r', MEMOIZE = 0x94, BINGET = b'h', LONG_BINGET = b'j',
        GLOBAL = b'c', STACK_GLOBAL = 0x93, EXT1 = 0x82, EXT2 = 0x83, EXT4 = 0x84, BINPERSID = b'Q',
        REDUCE = b'R', NEWOBJ = 0x81, NEWOBJ_EX = 0x92, BUILD = b'b', INST = b'i', OBJ = b'o',
    }
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    /// Anything that cannot lead to a tensor or name one.
    Other,
    None,
    Bool(bool),
    Int(i64),
    /// An integer of more than eight bytes, little-endian.
    BigInt(&'a [u8]),
    Float(f64),
    Text(&'a str),
    /// A string that is not UTF-8, which Python 2 allowed.
    Latin1(&'a [u8]),
    /// A string or bytes of more than [`MAX_TEXT_BYTES`], such as the elements of a NumPy array.
    Long(&'a [u8]),
    Node(usize),
}

impl<'a> Value<'a> {
    pub fn text(self) -> Option<&'a str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Any kind of string, as it lies in the pickle.
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::Text(text) => Some(text.as_bytes()),
            Self::Latin1(bytes) | Self::Long(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn count(self) -> Option<usize> {
        if let Self::Int(value) = self { value.try_into().ok() } else { None }
    }
}

pub(super) enum Node<'a> {
    /// A list, a tuple or a set.
    Sequence(Vec<Value<'a>>),
    Dict(Vec<(Value<'a>, Value<'a>)>),
    /// A module, and a name in it.
    Global(&'a str, &'a str),
    /// What calling `callable` would return. It has `items` if it is some kind of dict or list.
    Call {
        callable: Value<'a>,
        arguments: Value<'a>,
        items: Vec<(Value<'a>, Value<'a>)>,
        /// What `__setstate__` would be given: for most objects, a dict of their attributes.
        state: Value<'a>,
    },
    /// A reference to something outside the pickle.
    Persistent(Value<'a>),
}

pub(super) struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: Value<'a>,
    /// See [`Self::spend`].
    pub steps_left: Cell<usize>,
}

impl<'a> Pickle<'a> {
    /// Parses the pickle at the start of `input`, and moves `input` past it.
    pub fn parse(input: &mut &'a [u8]) -> Result<Self> {
        let mut machine = Machine { input, ..Machine::default() };
        for opcodes in 1..=MAX_OPCODES {
            let [opcode] = machine.array()?;
            if opcode == op::STOP {
                *input = machine.input;
                let steps_left = Cell::new(4 * opcodes + (1 << 21));
                return Ok(Self { root: machine.pop()?, nodes: machine.nodes, steps_left });
            }
            machine.step(opcode)?;
            if machine.nodes.len() + machine.memo.len() > MAX_OBJECTS {
                break;
            }
        }
        Err(Error::input("its pickle holds millions of Python objects. Save the state dict alone"))
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    stack: Vec<Value<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    nodes: Vec<Node<'a>>,
}

fn malformed() -> Error {
    truncated("its pickle is malformed")
}

fn string(bytes: &[u8]) -> Value<'_> {
    if bytes.len() > MAX_TEXT_BYTES {
        Value::Long(bytes)
    } else {
        str::from_utf8(bytes).map_or(Value::Latin1(bytes), Value::Text)
    }
}

fn integer(bytes: &[u8]) -> Value<'_> {
    let negative = bytes.last().is_some_and(|&top| top >= 0x80);
    let mut extended = [if negative { 0xff } else { 0 }; 8];
    let Some(low) = extended.get_mut(..bytes.len()) else { return Value::BigInt(bytes) };
    low.copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(extended))
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => _ = self.take(1)?,
            op::FRAME => _ = self.take(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP if self.marks.last() == Some(&self.stack.len()) => _ = self.marks.pop(),
            op::POP => _ = self.pop()?,
            op::BUILD => {
                let new = self.pop()?;
                if let Some(Node::Call { state, .. }) = self.top_node()? {
                    *state = new;
                }
            }
            op::POP_MARK => _ = self.pop_to_mark()?,
            op::BINPUT | op::LONG_BINPUT | op::MEMOIZE => {
                let key = match opcode {
                    op::BINPUT => self.unsigned(1)?,
                    op::LONG_BINPUT => self.unsigned(4)?,
                    _ => self.memo.len(),
                };
                self.memo.insert(key, self.top()?);
            }
            op::APPEND | op::APPENDS | op::ADDITEMS => {
                let new = if opcode == op::APPEND { self.pop_last(1)? } else { self.pop_to_mark()? };
                match self.top_node()? {
                    Some(Node::Sequence(items)) => items.extend(new),
                    Some(Node::Call { items, .. }) => items.extend(new.into_iter().map(|item| (Value::Other, item))),
                    _ => {}
                }
            }
            op::SETITEM | op::SETITEMS => {
                let new = if opcode == op::SETITEM { self.pop_last(2)? } else { self.pop_to_mark()? };
                if let Some(Node::Dict(items) | Node::Call { items, .. }) = self.top_node()? {
                    items.extend(pairs(&new)?);
                }
            }
            _ => {
                let value = self.value(opcode)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// The result of an opcode that pushes one.
    fn value(&mut self, opcode: u8) -> Result<Value<'a>> {
        Ok(match opcode {
            op::NONE => Value::None,
            op::NEWTRUE | op::NEWFALSE => Value::Bool(opcode == op::NEWTRUE),
            op::BINFLOAT => Value::Float(f64::from_be_bytes(self.array()?)),
            op::BININT1 => Value::Int(u8::from_le_bytes(self.array()?).into()),
            op::BININT2 => Value::Int(u16::from_le_bytes(self.array()?).into()),
            op::BININT => integer(self.take(4)?),
            op::LONG1 => integer(self.counted(1)?),
            op::LONG4 => integer(self.counted(4)?),
            // Python 2 writes an `int` of more than 32 bits as text, in every protocol.
            op::INT | op::LONG => self.line()?.trim_end_matches('L').parse().map_or(Value::Other, Value::Int),
            op::SHORT_BINSTRING | op::SHORT_BINUNICODE | op::SHORT_BINBYTES => string(self.counted(1)?),
            op::BINSTRING | op::BINUNICODE | op::BINBYTES => string(self.counted(4)?),
            op::BINUNICODE8 | op::BINBYTES8 | op::BYTEARRAY8 => string(self.counted(8)?),
            op::EXT1..=op::EXT4 => {
                self.take(if opcode == op::EXT2 {
                    2
                } else if opcode == op::EXT1 {
                    1
                } else {
                    4
                })?;
                Value::Other
            }
            op::DUP => self.top()?,
            op::BINGET | op::LONG_BINGET => {
                let key = self.unsigned(if opcode == op::BINGET { 1 } else { 4 })?;
                *self.memo.get(&key).ok_or_else(malformed)?
            }
            _ => {
                let node = self.node(opcode)?;
                self.nodes.push(node);
                Value::Node(self.nodes.len() - 1)
            }
        })
    }

    /// The result of an opcode that pushes a new container or object.
    fn node(&mut self, opcode: u8) -> Result<Node<'a>> {
        Ok(match opcode {
            op::EMPTY_TUPLE | op::EMPTY_LIST | op::EMPTY_SET => Node::Sequence(Vec::new()),
            op::TUPLE1..=op::TUPLE3 => Node::Sequence(self.pop_last(usize::from(opcode - op::TUPLE1) + 1)?),
            op::TUPLE | op::LIST | op::FROZENSET => Node::Sequence(self.pop_to_mark()?),
            op::EMPTY_DICT => Node::Dict(Vec::new()),
            op::DICT => Node::Dict(pairs(&self.pop_to_mark()?)?.collect()),
            op::GLOBAL => Node::Global(self.line()?, self.line()?),
            op::STACK_GLOBAL => {
                let (name, module) = self.pop()?.text().zip(self.pop()?.text()).ok_or_else(malformed)?;
                Node::Global(module, name)
            }
            op::REDUCE | op::NEWOBJ => {
                let parts = self.pop_last(2)?;
                Node::Call { callable: parts[0], arguments: parts[1], items: Vec::new(), state: Value::None }
            }
            // Nothing that is read is made in these ways. Their arguments are kept only to be searched for tensors.
            op::NEWOBJ_EX | op::OBJ | op::INST => {
                if opcode == op::INST {
                    self.line().and_then(|_module| self.line())?;
                }
                let parts = if opcode == op::NEWOBJ_EX { self.pop_last(3)? } else { self.pop_to_mark()? };
                let class = parts.first().copied().filter(|_| opcode != op::INST);
                self.nodes.push(Node::Sequence(parts));
                let arguments = Value::Node(self.nodes.len() - 1);
                Node::Call { callable: class.unwrap_or(Value::Other), arguments, items: Vec::new(), state: Value::None }
            }
            op::BINPERSID => Node::Persistent(self.pop()?),
            _ => {
                return Err(truncated(format!("its pickle has the opcode {opcode:#04x}, unknown in protocols 2 to 5")));
            }
        })
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.input.split_off(..length).ok_or_else(|| truncated("its pickle ends early"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| malformed())
    }

    fn unsigned(&mut self, width: usize) -> Result<usize> {
        let value = self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        value.try_into().map_err(|_| malformed())
    }

    /// Bytes that follow their length, which is `width` bytes wide.
    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let length = self.unsigned(width)?;
        self.take(length)
    }

    fn line(&mut self) -> Result<&'a str> {
        let length = self.input.iter().take(MAX_TEXT_BYTES).position(|&byte| byte == b'\n').ok_or_else(malformed)?;
        str::from_utf8(&self.take(length + 1)?[..length]).map_err(|_| malformed())
    }

    fn top(&self) -> Result<Value<'a>> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn top_node(&mut self) -> Result<Option<&mut Node<'a>>> {
        Ok(if let Value::Node(index) = self.top()? { self.nodes.get_mut(index) } else { None })
    }

    fn pop(&mut self) -> Result<Value<'a>> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Value<'a>>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value<'a>>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(malformed)?)
    }
}

fn pairs<'a>(flat: &[Value<'a>]) -> Result<impl Iterator<Item = (Value<'a>, Value<'a>)>> {
    let (pairs, []) = flat.as_chunks() else { return Err(malformed()) };
    Ok(pairs.iter().map(|&[key, value]| (key, value)))
}
