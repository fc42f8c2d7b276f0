//! Samples that can be fetched by number.

use candle_core::{Device, Result, Tensor, bail};

/// A set of samples. A tensor is one, with the samples along its first axis, and so is a pair or a triple of sets.
///
/// Keep tensors on the host: only a batch at a time goes to the device.
pub trait Data {
    /// Some samples, as the model takes them.
    type Batch;

    /// How many samples there are.
    fn samples(&self) -> Result<usize>;

    /// The samples with these `indices`, which may repeat, on `device`. For a run to repeat, they must be the same every time.
    fn batch(&self, indices: &[usize], device: &Device) -> Result<Self::Batch>;
}

impl Data for Tensor {
    type Batch = Tensor;

    fn samples(&self) -> Result<usize> {
        self.dim(0)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<Tensor> {
        let all = self.detach();
        if all.is_contiguous() && all.device().is_cpu() {
            let indices = Tensor::from_iter(indices.iter().map(|index| *index as i64), all.device())?;
            return all.index_select(&indices, 0)?.to_device(device);
        }
        // candle's `index_select` takes no view, such as overlapping windows, and on a GPU nothing past 2³¹ elements.
        let rows = indices.iter().map(|index| all.narrow(0, *index, 1)).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&rows, 0)?.force_contiguous()?.to_device(device)
    }
}

fn same_count(first: usize, other: usize) -> Result<usize> {
    if first != other {
        bail!("one part of the data has {first} samples and another has {other}");
    }
    Ok(first)
}

impl<A: Data, B: Data> Data for (A, B) {
    type Batch = (A::Batch, B::Batch);

    fn samples(&self) -> Result<usize> {
        same_count(self.0.samples()?, self.1.samples()?)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<Self::Batch> {
        Ok((self.0.batch(indices, device)?, self.1.batch(indices, device)?))
    }
}

impl<A: Data, B: Data, C: Data> Data for (A, B, C) {
    type Batch = (A::Batch, B::Batch, C::Batch);

    fn samples(&self) -> Result<usize> {
        same_count(same_count(self.0.samples()?, self.1.samples()?)?, self.2.samples()?)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<Self::Batch> {
        Ok((self.0.batch(indices, device)?, self.1.batch(indices, device)?, self.2.batch(indices, device)?))
    }
}
