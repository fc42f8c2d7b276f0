//! Linear layers, layer norms and the step that lays tokens out, each with its backward pass.

use candle_core::Tensor;
use sconce_runtime::ops::{Axis, Gather, LayerNorm, LayerNormBackward, NormSaved, Reduction, Site, Slide};
use sconce_runtime::{Precision, Result};

use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

/// How a fresh linear layer's weights are drawn.
#[derive(Clone, Copy)]
pub(super) enum Scheme {
    /// MAE's.
    Xavier,
    /// PyTorch's default, which RAE's decoder keeps.
    FanIn,
}

pub(super) struct Linear {
    site: Site,
    pub(super) weight: Parameter,
    pub(super) bias: Parameter,
}

impl Linear {
    pub(super) fn new(site: Site, layout: &mut Layout, inputs: usize, outputs: usize, scheme: Scheme) -> Self {
        let bound = match scheme {
            Scheme::Xavier => (6.0 / (inputs + outputs) as f32).sqrt(),
            Scheme::FanIn => (1.0 / inputs as f32).sqrt(),
        };
        let weight = layout.add(format!("{}.weight", site.path()), &[outputs, inputs], Init::Uniform(bound));
        let bias = layout.add(format!("{}.bias", site.path()), &[outputs], Init::Constant(0.0));
        Self { site, weight, bias }
    }

    pub(super) fn site(&self) -> &Site {
        &self.site
    }

    pub(super) fn precision(&self) -> Precision {
        self.site.precision()
    }

    /// The weight and the bias, in the types that a forward pass takes them in.
    pub(super) fn parameters<'a>(&self, weights: &'a Weights, consumer: Precision) -> [&'a Tensor; 2] {
        [weights.get(self.weight, self.precision()), weights.get(self.bias, self.site.output_for(consumer))]
    }

    pub(super) fn forward(&self, weights: &Weights, x: &Tensor, consumer: Precision) -> Result<Tensor> {
        let [weight, bias] = self.parameters(weights, consumer);
        self.site.linear(x, weight, Some(bias), consumer)
    }

    pub(super) fn input_gradient(&self, weights: &Weights, gradient: &Tensor, producer: Precision) -> Result<Tensor> {
        self.site.linear_input_gradient(gradient, weights.get(self.weight, self.precision()), producer)
    }

    pub(super) fn weight_gradient(&self, gradients: &mut Gradients, gradient: &Tensor, x: &Tensor) -> Result<()> {
        gradients
            .sink_if_trained(self.weight)?
            .map_or(Ok(()), |sink| self.site.linear_weight_gradient(gradient, x, &sink))
    }

    /// For a layer whose neighbour does not sum the bias's gradient on the way.
    pub(super) fn parameter_gradients(&self, gradients: &mut Gradients, gradient: &Tensor, x: &Tensor) -> Result<()> {
        self.site.column_sums(gradient, &gradients.sink(self.bias)?)?;
        self.weight_gradient(gradients, gradient, x)
    }
}

/// The f32 residual stream, and a branch's output that the next norm will add to it.
#[derive(Clone)]
pub(super) struct Stream {
    pub(super) sum: Tensor,
    pub(super) branch: Option<Tensor>,
    pub(super) branch_scale: Option<Parameter>,
}

/// The gradient of a [`Stream`]: in f32 for the sum, and in its own type for the branch.
pub(super) struct StreamGradient {
    pub(super) sum: Tensor,
    pub(super) branch: Tensor,
}

pub(super) struct Norm {
    site: Site,
    weight: Parameter,
    bias: Parameter,
    pub(super) epsilon: f32,
    /// RAE drops the gain and offset of the encoder's last norm.
    pub(super) affine: bool,
}

impl Norm {
    pub(super) fn new(site: Site, layout: &mut Layout, width: usize, epsilon: f64) -> Self {
        let weight = layout.add(format!("{}.weight", site.path()), &[width], Init::Constant(1.0));
        let bias = layout.add(format!("{}.bias", site.path()), &[width], Init::Constant(0.0));
        Self { site, weight, bias, epsilon: epsilon as f32, affine: true }
    }

    pub(super) fn forward(
        &self,
        weights: &Weights,
        stream: &Stream,
        consumer: Precision,
    ) -> Result<(Tensor, NormSaved)> {
        let vector = |parameter| weights.get(parameter, Precision::F32);
        self.site.layer_norm(LayerNorm {
            centred: true,
            stream: &stream.sum,
            branch: stream.branch.as_ref(),
            branch_scale: stream.branch_scale.map(vector),
            weight: self.affine.then(|| vector(self.weight)),
            bias: self.affine.then(|| vector(self.bias)),
            epsilon: self.epsilon,
            output: consumer,
        })
    }

    /// `bypass` is what reaches the stream around this norm. `branch` is the layer whose output this norm added, and its
    /// bias gets its gradient here.
    pub(super) fn backward(
        &self,
        (weights, gradients): (&Weights, &mut Gradients),
        gradient: &Tensor,
        bypass: Option<&Tensor>,
        saved: &NormSaved,
        branch: Option<&Linear>,
    ) -> Result<StreamGradient> {
        let (sum, branch) = self.site.layer_norm_backward(LayerNormBackward {
            gradient,
            stream_gradient: bypass,
            saved,
            weight: weights.get(self.weight, Precision::F32),
            branch: branch.map_or(Precision::F32, Linear::precision),
            weight_sink: gradients.sink_if_trained(self.weight)?.as_ref(),
            bias_sink: gradients.sink_if_trained(self.bias)?.as_ref(),
            branch_bias_sink: branch.map_or(Ok(None), |layer| gradients.sink_if_trained(layer.bias))?.as_ref(),
        })?;
        Ok(StreamGradient { sum, branch })
    }
}

/// Rows of `source`, in the order of the u32 `rows`. An index past the end gives zeros.
pub(super) fn pick(site: &Site, source: &Tensor, rows: &Tensor, output: Precision) -> Result<Tensor> {
    site.gather(Gather { source, rows, tokens: None, positions: None, output })
}

/// The mean of each run of `count` rows of the f32 `x`.
pub(super) fn mean_of_runs(site: &Site, x: &Tensor, count: usize) -> Result<Tensor> {
    let axes = [Axis::FLAT, Axis::new(count, count, 1, 0, 1)?];
    site.slide(x, Slide { axes, reduction: Reduction::Mean, rectify: false })
}

/// Where each row of a sequence comes from, and the reverse. All are u32 indices.
pub(super) struct Arrangement {
    /// Into the embedded rows, and past their end into the learned tokens.
    pub(super) rows: Tensor,
    pub(super) positions: Tensor,
    /// Where each embedded row went.
    pub(super) embedded_at: Tensor,
    /// Where the learned token went.
    pub(super) token_at: Tensor,
}

/// Projects rows to the stream's width, mixes learned tokens in, and adds positions.
pub(super) struct Embedding {
    pub(super) projection: Linear,
    pub(super) tokens: Option<Parameter>,
}

impl Embedding {
    pub(super) fn forward(
        &self,
        weights: &Weights,
        x: &Tensor,
        positions: Option<&Tensor>,
        arrangement: &Arrangement,
    ) -> Result<Tensor> {
        self.projection.site.gather(Gather {
            source: &self.projection.forward(weights, x, self.projection.precision())?,
            rows: &arrangement.rows,
            tokens: self.tokens.map(|tokens| weights.get(tokens, Precision::F32)),
            positions: positions.map(|table| (table, &arrangement.positions)),
            output: Precision::F32,
        })
    }

    /// Returns the gradient of the projection's output. Only an embedding with one learned token is ever trained.
    pub(super) fn backward(
        &self,
        gradients: &mut Gradients,
        gradient: &Tensor,
        x: &Tensor,
        arrangement: &Arrangement,
    ) -> Result<Tensor> {
        let site = &self.projection.site;
        if let Some(token) = self.tokens {
            site.column_sums(&pick(site, gradient, &arrangement.token_at, Precision::F32)?, &gradients.sink(token)?)?;
        }
        let projected = pick(site, gradient, &arrangement.embedded_at, site.precision())?;
        self.projection.parameter_gradients(gradients, &projected, x)?;
        Ok(projected)
    }
}
