//! The weights of a protected module.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// Reads weights in f32 and converts them. Some builders, such as a `VarMap`'s, ignore the type and device asked for.
pub(super) struct Converted(pub(super) VarBuilder<'static>);

impl Converted {
    fn convert(
        read: impl FnOnce(DType) -> candle_core::Result<Tensor>,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let is_narrow = matches!(dtype, DType::BF16 | DType::F16);
        read(if is_narrow { DType::F32 } else { dtype })?.detach().to_dtype(dtype)?.to_device(device)
    }
}

impl SimpleBackend for Converted {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Self::convert(|dtype| self.0.get_with_hints_dtype(shape, name, init, dtype), dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Self::convert(|dtype| self.0.get_unchecked_dtype(name, dtype), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}
