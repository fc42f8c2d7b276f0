//! One head of the discriminator: two convolutions along the tokens, and a logit for each token.

use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::Tensor;
use sconce_runtime::ops::{Fold, Sink, Site, TokenNorm, Window};
use sconce_runtime::{Precision, Result, Runtime};

use super::spectral::{Scaled, SpectralLinear};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

/// The shape of a discriminator's heads.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadSettings {
    /// The blocks, from 0, that have a head on their output. One more head is always on the last block's.
    pub depths: Vec<usize>,
    /// The tokens that the second convolution spans.
    pub kernel: usize,
    /// How many groups of channels are normalised. `None` is one for each channel.
    pub groups: Option<usize>,
    /// Added to the variance in every norm, the backbone's too.
    pub epsilon: f64,
    /// Whether each weight is divided by its largest singular value.
    pub spectral_norm: bool,
}

pub(super) struct Head {
    /// The block whose output it takes.
    pub(super) depth: usize,
    pub(super) layers: [SpectralLinear; 3],
    /// The gain and offset after each of the first two layers.
    norms: [[Parameter; 2]; 2],
    tokens: usize,
    window: Window,
    group: usize,
    epsilon: f32,
}

pub(super) struct HeadSaved {
    /// Each layer's input, and the first two's outputs.
    inputs: [Tensor; 3],
    outputs: [Tensor; 2],
}

impl Head {
    pub(super) fn new(
        runtime: &Runtime,
        layout: &mut Layout,
        (index, depth): (usize, usize),
        [tokens, width]: [usize; 2],
        settings: &HeadSettings,
    ) -> Self {
        let path = |name: &str| format!("discriminator.heads.{index}.{name}");
        // The residual sum is scaled by √½, which is folded into the layer after it.
        let layers = [
            ("conv1", [width, width], 1.0),
            ("conv2", [settings.kernel * width, width], 1.0),
            ("logits", [width, 1], FRAC_1_SQRT_2),
        ]
        .map(|(name, sizes, factor)| {
            SpectralLinear::new(runtime.site(&path(name)), layout, sizes, settings.spectral_norm, factor)
        });
        layout.trainable = true;
        let norms = ["norm1", "norm2"].map(|norm| {
            [("weight", 1.0), ("bias", 0.0)]
                .map(|(part, value)| layout.add(path(&format!("{norm}.{part}")), &[width], Init::Constant(value)))
        });
        let (group, epsilon) = (settings.groups.map_or(1, |groups| width / groups), settings.epsilon as f32);
        Self { depth, layers, norms, tokens, window: Window::ring(tokens, settings.kernel), group, epsilon }
    }

    pub(super) fn sites(&self) -> [&Site; 3] {
        self.layers.each_ref().map(|layer| layer.layer.site())
    }

    fn norm<'a>(&self, weights: &'a Weights, index: usize, x: &'a Tensor) -> TokenNorm<'a> {
        let [weight, bias] = self.norms[index].map(|vector| weights.get(vector, Precision::F32));
        TokenNorm { x, tokens: self.tokens, group: self.group, weight, bias, epsilon: self.epsilon }
    }

    /// Returns an f32 logit for each row of `x`.
    pub(super) fn forward(&self, weights: &Weights, scaled: &[Scaled; 3], x: Tensor) -> Result<(Tensor, HeadSaved)> {
        let ([first, second, last], [conv1, conv2, logits]) = (&self.layers, self.sites());
        let pointwise = first.forward(weights, &scaled[0], &x, conv2.precision())?;
        let hidden = conv1.token_norm(self.norm(weights, 0, &pointwise), None, conv2.output_for(logits.precision()))?;
        let unfolded = conv2.unfold(&hidden, self.window, false, conv2.precision())?;
        let spread = second.forward(weights, &scaled[1], &unfolded, logits.precision())?;
        let sum = conv2.token_norm(self.norm(weights, 1, &spread), Some(&hidden), logits.precision())?;
        let result = last.forward(weights, &scaled[2], &sum, Precision::F32)?;
        Ok((result, HeadSaved { inputs: [x, unfolded, sum], outputs: [pointwise, spread] }))
    }

    /// From the gradient of the logits to that of the first layer's output. With `gradients`, the head gets its own.
    pub(super) fn backward(
        &self,
        (weights, scaled): (&Weights, &[Scaled; 3]),
        mut gradients: Option<&mut Gradients>,
        grad: &Tensor,
        saved: &HeadSaved,
    ) -> Result<Tensor> {
        let sites @ [conv1, conv2, logits] = self.sites();
        let mut through_norm = |index: usize, grad: &Tensor| {
            let parameters = [self.norms[index][0], self.norms[index][1], self.layers[index].layer.bias];
            let sinks: Vec<Sink> = match &mut gradients {
                Some(gradients) => {
                    parameters.into_iter().map(|parameter| gradients.sink(parameter)).collect::<Result<_>>()?
                }
                None => Vec::new(),
            };
            let norm = self.norm(weights, index, &saved.outputs[index]);
            sites[index].token_norm_backward(norm, grad, [0, 1, 2].map(|at| sinks.get(at)), sites[index].precision())
        };
        let of_sum = logits.linear_input_gradient(grad, &scaled[2].weight, conv2.precision())?;
        let of_spread = through_norm(1, &of_sum)?;
        let of_hidden = conv2.fold(Fold {
            gradient: &conv2.linear_input_gradient(&of_spread, &scaled[1].weight, conv1.precision())?,
            window: self.window,
            rectified: None,
            added: Some(&of_sum),
            output: conv1.precision(),
        })?;
        let of_pointwise = through_norm(0, &of_hidden)?;
        if let Some(gradients) = gradients {
            logits.column_sums(grad, &gradients.sink(self.layers[2].layer.bias)?)?;
            for (index, grad) in [&of_pointwise, &of_spread, grad].into_iter().enumerate() {
                self.layers[index].weight_gradient(gradients, &scaled[index], grad, &saved.inputs[index])?;
            }
        }
        Ok(of_pointwise)
    }
}
