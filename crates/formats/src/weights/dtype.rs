//! The element types of weight files, and what each format and candle call them.

use std::borrow::Cow;
use std::fmt;

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype as Safe;
use serde::{Serialize, Serializer};

use crate::{Error, Result};

struct Description {
    name: &'static str,
    size: usize,
    safetensors: Option<Safe>,
    candle: Option<DType>,
    torch_dtype: &'static str,
    /// Newer types have no storage class, and are saved as untyped bytes.
    torch_storage: Option<&'static str>,
}

macro_rules! stored_types {
    ($($variant:ident: $name:literal, $size:literal, $safe:expr, $candle:expr, $torch:literal, $storage:expr;)*) => {
        /// The type of a tensor's elements in a file. Displayed as `f32`, `bf16`, `i64`, `bool` and so on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum StoredType {
            $(#[doc = concat!("`torch.", $torch, "`.")] $variant,)*
        }

        impl StoredType {
            const ALL: &[Self] = &[$(Self::$variant),*];

            fn describe(self) -> Description {
                match self {$(
                    Self::$variant => Description {
                        name: $name,
                        size: $size,
                        safetensors: $safe,
                        candle: $candle,
                        torch_dtype: $torch,
                        torch_storage: $storage,
                    },
                )*}
            }
        }
    };
}

stored_types! {
    F64: "f64", 8, Some(Safe::F64), Some(DType::F64), "float64", Some("DoubleStorage");
    F32: "f32", 4, Some(Safe::F32), Some(DType::F32), "float32", Some("FloatStorage");
    F16: "f16", 2, Some(Safe::F16), Some(DType::F16), "float16", Some("HalfStorage");
    BF16: "bf16", 2, Some(Safe::BF16), Some(DType::BF16), "bfloat16", Some("BFloat16Storage");
    F8E4M3: "f8e4m3", 1, Some(Safe::F8_E4M3), Some(DType::F8E4M3), "float8_e4m3fn", None;
    F8E5M2: "f8e5m2", 1, Some(Safe::F8_E5M2), None, "float8_e5m2", None;
    I64: "i64", 8, Some(Safe::I64), Some(DType::I64), "int64", Some("LongStorage");
    I32: "i32", 4, Some(Safe::I32), Some(DType::I32), "int32", Some("IntStorage");
    I16: "i16", 2, Some(Safe::I16), Some(DType::I16), "int16", Some("ShortStorage");
    I8: "i8", 1, Some(Safe::I8), None, "int8", Some("CharStorage");
    U64: "u64", 8, Some(Safe::U64), None, "uint64", None;
    U32: "u32", 4, Some(Safe::U32), Some(DType::U32), "uint32", None;
    U16: "u16", 2, Some(Safe::U16), None, "uint16", None;
    U8: "u8", 1, Some(Safe::U8), Some(DType::U8), "uint8", Some("ByteStorage");
    Bool: "bool", 1, Some(Safe::BOOL), None, "bool", Some("BoolStorage");
    C64: "c64", 8, Some(Safe::C64), None, "complex64", Some("ComplexFloatStorage");
    C128: "c128", 16, None, None, "complex128", Some("ComplexDoubleStorage");
}

impl StoredType {
    /// The bytes that one element takes.
    pub fn size(self) -> usize {
        self.describe().size
    }

    /// The type it is loaded as: itself if candle has it, or else one that holds the same values.
    ///
    /// A `u64` tensor loads only if its values fit `i64`. Complex types give `None`.
    pub fn loads_as(self) -> Option<DType> {
        match self {
            Self::Bool => Some(DType::U8),
            Self::I8 => Some(DType::I16),
            Self::U16 => Some(DType::U32),
            Self::U64 => Some(DType::I64),
            Self::F8E5M2 => Some(DType::F16),
            _ => self.describe().candle,
        }
    }

    pub(super) fn tensor(self, bytes: &[u8], shape: &[usize], device: &Device) -> Result<Tensor> {
        let dtype = self.loads_as().ok_or_else(|| Error::input(format!("candle has no type for {self} values")))?;
        let widened: Cow<[u8]> = match self {
            Self::I8 => bytes.iter().flat_map(|&byte| i16::from(byte.cast_signed()).to_le_bytes()).collect(),
            Self::U16 => bytes.as_chunks().0.iter().flat_map(|&[low, high]| [low, high, 0, 0]).collect(),
            // E5M2 is the upper byte of an f16.
            Self::F8E5M2 => bytes.iter().flat_map(|&byte| [0, byte]).collect(),
            Self::U64 if bytes.as_chunks().0.iter().any(|&value| i64::from_le_bytes(value) < 0) => {
                return Err(Error::input("candle has no type for u64 values of 2^63 and more"));
            }
            _ => bytes.into(),
        };
        Ok(Tensor::from_raw_buffer(&widened, dtype, shape, device)?)
    }

    fn find(matches: impl Fn(Description) -> bool) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| matches(dtype.describe()))
    }

    pub(super) fn from_candle(dtype: DType) -> Option<Self> {
        Self::find(|known| known.candle == Some(dtype))
    }

    pub(super) fn from_safetensors(dtype: Safe) -> Option<Self> {
        Self::find(|known| known.safetensors == Some(dtype))
    }

    pub(super) fn from_torch_dtype(name: &str) -> Option<Self> {
        Self::find(|known| known.torch_dtype == name)
    }

    pub(super) fn from_torch_storage(class: &str) -> Option<Self> {
        Self::find(|known| known.torch_storage == Some(class))
    }

    pub(super) fn safetensors(self) -> Option<Safe> {
        self.describe().safetensors
    }

    pub(super) fn torch_dtype(self) -> &'static str {
        self.describe().torch_dtype
    }

    pub(super) fn torch_storage(self) -> Option<&'static str> {
        self.describe().torch_storage
    }
}

impl fmt::Display for StoredType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.describe().name)
    }
}

impl Serialize for StoredType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
