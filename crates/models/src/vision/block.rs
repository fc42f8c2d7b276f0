//! The pre-norm ViT block that every encoder and decoder is made of.

use candle_core::Tensor;
use sconce_runtime::ops::{Arithmetic, AttentionSaved, Gelu, Mask, NormSaved, Site};
use sconce_runtime::{Error, Result};

use super::layers::{Linear, Norm, Scheme, Stream, StreamGradient};
use super::{Activation, Stack};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

/// What differs between families of blocks, apart from their sizes.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub(super) scheme: Scheme,
    pub(super) layer_scale: bool,
    pub(super) activation: Activation,
}

impl Style {
    pub(super) fn plain(scheme: Scheme) -> Self {
        Self { scheme, layer_scale: false, activation: Activation::Gelu }
    }
}

/// The sequences that a pass takes.
#[derive(Clone)]
pub(super) struct Sequences {
    pub(super) count: usize,
    /// The rotary positions of their tokens. Blocks that take them are never trained.
    pub(super) turns: Option<Tensor>,
}

impl Activation {
    /// The form, if it is one that has a backward pass.
    fn as_gelu(self) -> Option<Gelu> {
        match self {
            Self::Gelu => Some(Gelu::Erf),
            Self::GeluTanh => Some(Gelu::Tanh),
            Self::QuickGelu | Self::Swiglu => None,
        }
    }
}

pub(super) struct Block {
    norm1: Norm,
    qkv: Linear,
    attention: Site,
    proj: Linear,
    norm2: Norm,
    fc1: Linear,
    pub(super) fc2: Linear,
    /// DINOv2's factors on the two branches. Such blocks are never trained.
    scales: [Option<Parameter>; 2],
    heads: usize,
    activation: Activation,
}

pub(super) struct BlockSaved {
    norm1: NormSaved,
    attention_input: Tensor,
    attention: AttentionSaved,
    context: Tensor,
    norm2: NormSaved,
    mlp_input: Tensor,
    hidden: Tensor,
}

impl BlockSaved {
    /// The f32 stream as the block got it.
    pub(super) fn input(&self) -> &Tensor {
        &self.norm1.stream
    }
}

impl Block {
    /// `site` gives the module for a name inside this block.
    pub(super) fn new(site: impl Fn(&str) -> Site, layout: &mut Layout, stack: Stack, style: Style) -> Self {
        let Style { scheme, layer_scale, activation } = style;
        let Stack { width, heads, mlp, epsilon, .. } = stack;
        let norms = ["norm1", "norm2"].map(&site);
        let scales = norms.each_ref().map(|norm| {
            layer_scale.then(|| layout.add(norm.path().replace(".norm", ".scale"), &[width], Init::Constant(1.0)))
        });
        let [norm1, norm2] = norms.map(|norm| Norm::new(norm, layout, width, epsilon));
        let (first, hidden, second) = match activation {
            Activation::Swiglu => ("mlp.gate_up", 2 * mlp, "mlp.down"),
            _ => ("mlp.fc1", mlp, "mlp.fc2"),
        };
        Self {
            qkv: Linear::new(site("attn.qkv"), layout, width, 3 * width, scheme),
            attention: site("attn.core"),
            proj: Linear::new(site("attn.proj"), layout, width, width, scheme),
            fc1: Linear::new(site(first), layout, width, hidden, scheme),
            fc2: Linear::new(site(second), layout, mlp, width, scheme),
            norm1,
            norm2,
            scales,
            heads,
            activation,
        }
    }

    pub(super) fn forward(
        &self,
        weights: &Weights,
        stream: &Stream,
        sequences: &Sequences,
    ) -> Result<(Stream, BlockSaved)> {
        let (attention_input, norm1) = self.norm1.forward(weights, stream, self.qkv.precision())?;
        let mut qkv = self.qkv.forward(weights, &attention_input, self.attention.precision())?;
        if let Some(turns) = &sequences.turns {
            qkv = self.attention.rotate_heads(&qkv, turns, self.attention.precision())?;
        }
        let (context, attention) =
            self.attention.attention(&qkv, sequences.count, self.heads, &Mask::default(), self.proj.precision())?;
        let branch = self.proj.forward(weights, &context, self.proj.precision())?;
        let stream = Stream { sum: norm1.stream.clone(), branch: Some(branch), branch_scale: self.scales[0] };

        let (mlp_input, norm2) = self.norm2.forward(weights, &stream, self.fc1.precision())?;
        let (hidden, activated) = self.activate(weights, &mlp_input)?;
        let branch = self.fc2.forward(weights, &activated, self.fc2.precision())?;
        let stream = Stream { sum: norm2.stream.clone(), branch: Some(branch), branch_scale: self.scales[1] };
        Ok((stream, BlockSaved { norm1, attention_input, attention, context, norm2, mlp_input, hidden }))
    }

    /// The MLP's first layer, before and after the activation.
    fn activate(&self, weights: &Weights, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let (site, consumer) = (self.fc1.site(), self.fc2.precision());
        if let Some(gelu) = self.activation.as_gelu() {
            return site.linear_gelu(x, self.fc1.parameters(weights, consumer), gelu, self.fc2.site());
        }
        let hidden = self.fc1.forward(weights, x, consumer)?;
        let activated = match self.activation {
            Activation::Swiglu => self.fc2.site().swiglu(&hidden, consumer)?,
            _ => site.combine_with_number(&hidden, Arithmetic::Swish, 1.702)?,
        };
        Ok((hidden, activated))
    }

    /// The norm after this block has given `fc2`'s bias its gradient, and `norm1` does the same for `previous`.
    pub(super) fn backward(
        &self,
        weights: &Weights,
        gradients: &mut Gradients,
        after: StreamGradient,
        saved: BlockSaved,
        previous: Option<&Self>,
    ) -> Result<StreamGradient> {
        let gelu = self.activation.as_gelu().ok_or_else(|| Error::failed("only a GELU has a backward pass"))?;
        let bias = gradients.sink_if_trained(self.fc1.bias)?;
        let (grad, activated) = self.fc2.site().linear_gelu_backward(
            &after.branch,
            weights.get(self.fc2.weight, self.fc2.precision()),
            (&saved.hidden, gelu),
            (self.fc1.site(), bias.as_ref()),
        )?;
        self.fc2.weight_gradient(gradients, &after.branch, &activated)?;
        self.fc1.weight_gradient(gradients, &grad, &saved.mlp_input)?;
        let grad = self.fc1.input_gradient(weights, &grad, self.fc1.precision())?;
        let middle =
            self.norm2.backward((weights, gradients), &grad, Some(&after.sum), &saved.norm2, Some(&self.proj))?;

        self.proj.weight_gradient(gradients, &middle.branch, &saved.context)?;
        let grad = self.proj.input_gradient(weights, &middle.branch, self.attention.precision())?;
        let bias = gradients.sink_if_trained(self.qkv.bias)?;
        let grad = self.attention.attention_backward(&grad, &saved.attention, self.qkv.precision(), bias.as_ref())?;
        self.qkv.weight_gradient(gradients, &grad, &saved.attention_input)?;
        let grad = self.qkv.input_gradient(weights, &grad, self.qkv.precision())?;
        self.norm1.backward(
            (weights, gradients),
            &grad,
            Some(&middle.sum),
            &saved.norm1,
            previous.map(|block| &block.fc2),
        )
    }
}
