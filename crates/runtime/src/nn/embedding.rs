//! A table of vectors.

use std::fmt;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarBuilder;

use super::binding::site_of;
use super::function::{Function, apply, rows};
use crate::ops::Gather;
use crate::site::Site;
use crate::{Precision, Result};

/// Like `candle_nn::embedding`.
pub fn embedding(count: usize, width: usize, weights: VarBuilder) -> candle_core::Result<Embedding> {
    let site = site_of(&weights)?;
    Ok(Embedding { site, table: candle_nn::embedding(count, width, weights)?.embeddings().clone() })
}

/// A drop-in for `candle_nn::Embedding`. An id that is out of range is an error, where candle's would fault a GPU.
#[derive(Clone)]
pub struct Embedding {
    site: Site,
    table: Tensor,
}

impl fmt::Debug for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedding").field("path", &self.site.path()).field("table", &self.table).finish()
    }
}

impl Embedding {
    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.table
    }

    fn checked(&self, ids: &Tensor) -> Result<Vec<u32>> {
        if !ids.dtype().is_int() {
            return Err(self.site.refuse(format!("expected integer ids, not {}", ids.dtype().as_str())));
        }
        let count = self.table.dim(0)?;
        let ids: Vec<i64> = ids.flatten_all()?.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.to_vec1()?;
        let in_range = |id: i64| u32::try_from(id).ok().filter(|id| (*id as usize) < count);
        ids.into_iter()
            .map(|id| in_range(id).ok_or_else(|| self.site.refuse(format!("there is no id {id} among {count}"))))
            .collect()
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        let checked = self.checked(ids)?;
        if checked.is_empty() {
            return Err(self.site.refuse("there are no ids").into());
        }
        let shape = [ids.dims(), &[self.table.dim(1)?]].concat();
        let ids = Tensor::new(checked, self.site.runtime.device())?;
        Ok(apply(LookUp { site: self.site.clone(), ids, shape, count: self.table.dim(0)? }, &[&self.table])?)
    }
}

struct LookUp {
    site: Site,
    ids: Tensor,
    /// Of the output.
    shape: Vec<usize>,
    /// The rows of the table.
    count: usize,
}

impl Function for LookUp {
    type Saved = ();

    fn site(&self) -> &Site {
        &self.site
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, ())> {
        let source = &inputs[0].contiguous()?;
        let gather = Gather { source, rows: &self.ids, tokens: None, positions: None, output: Precision::F32 };
        Ok((self.site.gather(gather)?.reshape(&self.shape[..])?, ()))
    }

    fn backward(&self, (): &(), _: &Tensor, grad: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let grad = self.site.cast(&rows(grad)?, Precision::F32)?;
        // candle adds the rows of one id in their order, so the sum is the same on every run.
        let zeros = self.site.zeros((self.count, grad.dim(1)?), Precision::F32)?;
        Ok(vec![Some(zeros.index_add(&self.ids, &grad, 0)?)])
    }
}
