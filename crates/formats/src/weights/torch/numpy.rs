//! NumPy arrays in a pickle. Before PyTorch 2.6, tensors on TPUs and DirectML devices were saved as these.

use super::pickle::{Pickle, Value};
use crate::weights::view::{Encoding, Region, View};
use crate::weights::{StoredType, truncated};
use crate::{Error, Result};

pub(super) fn is_array(pickle: &Pickle, value: Value) -> bool {
    let Some((module, function)) = pickle.class(value) else { return false };
    module.starts_with("numpy.") && matches!(function, "_reconstruct" | "_frombuffer")
}

/// An array of little-endian numbers or booleans.
pub(super) struct Array<'a> {
    pub dtype: StoredType,
    shape: Value<'a>,
    order: Order<'a>,
    data: Value<'a>,
}

enum Order<'a> {
    RowMajor,
    ColumnMajor,
    /// The shape is that of the memory, and these are the arguments of the `transpose` that gives the array.
    Transposed(Value<'a>),
}

impl<'a> Array<'a> {
    /// `None` for anything else, such as an array of strings.
    pub fn parse(pickle: &Pickle<'a>, value: Value) -> Option<Self> {
        if !is_array(pickle, value) {
            return None;
        }
        let parts = pickle.sequence(pickle.state(value)).or(pickle.arguments(value))?;
        let (dtype, shape, order, data) = match *parts {
            // Protocols 2 to 4 make an empty array, and give it this state.
            [Value::Int(1), shape, dtype, Value::Bool(false), data] => (dtype, shape, Order::RowMajor, data),
            [Value::Int(1), shape, dtype, Value::Bool(true), data] => (dtype, shape, Order::ColumnMajor, data),
            // The arguments of protocol 5's `_frombuffer`.
            [data, dtype, shape, Value::Text("C")] => (dtype, shape, Order::RowMajor, data),
            [data, dtype, shape, Value::Text("F")] => (dtype, shape, Order::ColumnMajor, data),
            [data, dtype, shape, Value::Text("K"), axes] => (dtype, shape, Order::Transposed(axes), data),
            _ => return None,
        };
        Some(Self { dtype: element_type(pickle, dtype)?, shape, order, data })
    }

    /// Its shape and elements. `source` holds the pickle.
    pub fn read(&self, pickle: &Pickle<'a>, source: &Region) -> Result<(Vec<usize>, View)> {
        let shape = pickle.counts(self.shape).ok_or_else(malformed)?;
        let in_order: Vec<usize> = (0..shape.len()).collect();
        let (stored_shape, axes) = match self.order {
            Order::RowMajor => (shape, in_order.clone()),
            Order::ColumnMajor => (shape.into_iter().rev().collect(), in_order.iter().copied().rev().collect()),
            Order::Transposed(axes) => (shape, pickle.counts(axes).ok_or_else(malformed)?),
        };
        let mut sorted = axes.clone();
        sorted.sort_unstable();
        if sorted != in_order {
            return Err(malformed());
        }
        let (bytes, encoding) = self.bytes(pickle).ok_or_else(malformed)?;
        let stored = if bytes.is_empty() { source.part(0, 0)? } else { source.locate(bytes)? };
        let view = View::transposed(stored, encoding, self.dtype.size(), &stored_shape, &axes)?;
        Ok((axes.iter().map(|&axis| stored_shape[axis]).collect(), view))
    }

    fn bytes(&self, pickle: &Pickle<'a>) -> Option<(&'a [u8], Encoding)> {
        if let Some(bytes) = self.data.bytes() {
            return Some((bytes, Encoding::Raw));
        }
        // Protocol 2, which is torch.save's default, has no opcode for bytes.
        match (pickle.class(self.data)?, pickle.arguments(self.data)?) {
            (("_codecs", "encode"), &[text, Value::Text("latin1")]) => Some((text.bytes()?, Encoding::Latin1)),
            ((_, "bytes"), []) => Some((&[], Encoding::Raw)),
            _ => None,
        }
    }
}

fn element_type(pickle: &Pickle, dtype: Value) -> Option<StoredType> {
    let byte_order = pickle.sequence(pickle.state(dtype))?.get(1)?.text()?;
    if !matches!(byte_order, "<" | "|") {
        return None;
    }
    Some(match pickle.arguments(dtype)?.first()?.text()? {
        "f8" => StoredType::F64,
        "f4" => StoredType::F32,
        "f2" => StoredType::F16,
        "i8" => StoredType::I64,
        "i4" => StoredType::I32,
        "i2" => StoredType::I16,
        "i1" => StoredType::I8,
        "u8" => StoredType::U64,
        "u4" => StoredType::U32,
        "u2" => StoredType::U16,
        "u1" => StoredType::U8,
        "b1" => StoredType::Bool,
        "c8" => StoredType::C64,
        _ => return None,
    })
}

fn malformed() -> Error {
    truncated("a NumPy array's description is malformed")
}
