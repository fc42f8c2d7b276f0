//! Lets any candle model load from a [`WeightFile`].

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::WeightFile;
use crate::Error;

impl WeightFile {
    /// A builder that loads each tensor when it is asked for, as `dtype` on `device`.
    ///
    /// To load part of a checkpoint, select it with [`Self::under`] first.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), dtype, device.clone())
    }
}

struct Backend(WeightFile);

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let stored = &self.0.find(name)?.0.shape;
        if stored != shape.dims() {
            let cause = format!("{name} has the shape {stored:?}, and the model needs {:?}", shape.dims());
            return Err(Error::reading(self.0.path(), cause).into());
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        if self.0.find(name)?.0.dtype.loads_as() == Some(dtype) {
            return Ok(self.0.load(name, device)?);
        }
        // Only the host can convert every pair of types.
        let stored = self.0.load(name, &Device::Cpu)?;
        // candle's conversion of f8 to f64 never returns. Going through f32 is exact.
        let stored = if stored.dtype() == DType::F8E4M3 { stored.to_dtype(DType::F32)? } else { stored };
        stored.to_dtype(dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.info(name).is_some()
    }
}
