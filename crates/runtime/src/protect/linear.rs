use std::fmt;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Module, Shape, Tensor};
use candle_nn::VarBuilder;

use crate::ops::Sink;
use crate::site::Site;
use crate::{Error, Precision, Result, Runtime};

/// A drop-in for `candle_nn::Linear` whose three products go through the runtime, under candle's autograd.
///
/// Keep its weights and inputs in f32. It computes in the runtime's type, and returns its input's.
///
/// ```
/// use candle_core::{DType, Module, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use sconce_runtime::{Runtime, protect::Linear};
///
/// let runtime = Runtime::options().open()?;
/// let weights = VarBuilder::from_varmap(&VarMap::new(), DType::F32, runtime.device());
/// let head = Linear::load(&runtime, 8, 2, weights.pp("head"))?;
/// let loss = head.forward(&Tensor::ones((4, 8), DType::F32, runtime.device())?)?.sqr()?.mean_all()?;
/// assert!(loss.backward()?.get(head.weight()).is_some());
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Linear {
    site: Site,
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// The layer called `path`, from a `[outputs, inputs]` weight on the runtime's device.
    pub fn new(runtime: &Runtime, path: &str, weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { site: runtime.site(path), weight, bias }
    }

    /// Like `candle_nn::linear`. The layer's path is the prefix of `weights`.
    pub fn load(runtime: &Runtime, inputs: usize, outputs: usize, weights: VarBuilder) -> Result<Self> {
        let path = weights.prefix();
        let layer = candle_nn::linear(inputs, outputs, weights)?;
        Ok(Self::new(runtime, &path, layer.weight().clone(), layer.bias().cloned()))
    }

    /// Like `candle_nn::linear_no_bias`.
    pub fn load_no_bias(runtime: &Runtime, inputs: usize, outputs: usize, weights: VarBuilder) -> Result<Self> {
        let path = weights.prefix();
        Ok(Self::new(runtime, &path, candle_nn::linear_no_bias(inputs, outputs, weights)?.weight().clone(), None))
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The numbers of outputs and inputs, if the tensors fit each other.
    fn check(&self, x: &Tensor) -> Result<(usize, usize)> {
        Precision::of(x).and(Precision::of(&self.weight))?;
        let problem = match (self.weight.dims(), self.bias.as_ref().map(Tensor::dims)) {
            ([outputs, _], Some(bias)) if bias != [*outputs] => format!("expected a bias of {outputs}, not {bias:?}"),
            (&[outputs, inputs], _) if x.dims().last() == Some(&inputs) => return Ok((outputs, inputs)),
            ([_, inputs], _) => format!("expected {inputs} input features, not {:?}", x.dims()),
            (weight, _) => format!("expected a weight of [outputs, inputs], not {weight:?}"),
        };
        Err(Error::input(problem))
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { site, weight, bias } = self;
        f.debug_struct("Linear").field("path", &site.path()).field("weight", weight).field("bias", bias).finish()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let (site, mut dims) = (&self.site, x.dims().to_vec());
        let (outputs, inputs) = self.check(x).map_err(|error| error.within(site.path()))?;
        dims.pop();
        let rows = x.reshape((dims.iter().product::<usize>(), inputs))?;
        let y = site.runtime.guard().run(|| {
            let y = site.linear(&rows.detach(), &self.weight.detach(), None, Precision::F32)?;
            site.runtime.require_finite(&format!("the output of {}", site.path()), &y).map(|()| y)
        })?;
        let tracked = rows.track_op() || self.weight.track_op();
        let mut y = if tracked { rows.apply_op3(&self.weight, &y, Gradients(site.clone()))? } else { y };
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&bias.to_dtype(y.dtype())?)?;
            site.runtime.require_finite(&format!("the output of {} with its bias", site.path()), &y)?;
        }
        dims.push(outputs);
        site.narrow("the output", &y, x.dtype())?.reshape(dims)
    }
}

/// Joins a finished product, its third argument, to the graph of the input and the weight.
struct Gradients(Site);

impl CustomOp3 for Gradients {
    fn name(&self) -> &'static str {
        "sconce-linear"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        y: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((y.try_clone(layout)?, layout.shape().clone()))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        y: &CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((y.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(
        &self,
        x: &Tensor,
        weight: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let site = &self.0;
        let sink = weight.track_op().then(|| site.unfilled(weight.shape(), Precision::F32)).transpose()?;
        let sink = sink.map(|tensor| Sink { tensor, accumulate: false });
        let gradient = gradient.detach();
        let x_gradient = site.runtime.guard().run(|| {
            sink.iter().try_for_each(|sink| site.linear_weight_gradient(&gradient, &x.detach(), sink))?;
            let x_gradient = x
                .track_op()
                .then(|| site.linear_input_gradient(&gradient, &weight.detach(), Precision::F32))
                .transpose()?;
            let mut gradients = x_gradient.iter().chain(sink.iter().map(|sink| &sink.tensor));
            gradients.try_for_each(|gradient| {
                site.runtime.require_finite(&format!("a gradient of {}", site.path()), gradient)
            })?;
            Ok(x_gradient)
        })?;
        let like = |gradient: Option<Tensor>, value: &Tensor| {
            gradient.map(|gradient| site.narrow("a gradient", &gradient, value.dtype())).transpose()
        };
        Ok((like(x_gradient, x)?, like(sink.map(|sink| sink.tensor), weight)?, None))
    }
}
