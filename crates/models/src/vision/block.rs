//! The pre-norm ViT block that every encoder and decoder is made of.

use candle_core::Tensor;
use sconce_runtime::Result;
use sconce_runtime::ops::{AttentionSaved, Gelu, Mask, NormSaved, Site};

use super::Stack;
use super::layers::{Linear, Norm, Scheme, Stream, StreamGradient};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

/// What differs between families of blocks, apart from their sizes.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub(super) scheme: Scheme,
    pub(super) layer_scale: bool,
    pub(super) gelu: Gelu,
}

impl Style {
    pub(super) fn plain(scheme: Scheme) -> Self {
        Self { scheme, layer_scale: false, gelu: Gelu::Erf }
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
    pub(super) gelu: Gelu,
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
        let Style { scheme, layer_scale, gelu } = style;
        let Stack { width, heads, mlp, epsilon, .. } = stack;
        let norms = ["norm1", "norm2"].map(&site);
        let scales = norms.each_ref().map(|norm| {
            layer_scale.then(|| layout.add(norm.path().replace(".norm", ".scale"), &[width], Init::Constant(1.0)))
        });
        let [norm1, norm2] = norms.map(|norm| Norm::new(norm, layout, width, epsilon));
        Self {
            qkv: Linear::new(site("attn.qkv"), layout, width, 3 * width, scheme),
            attention: site("attn.core"),
            proj: Linear::new(site("attn.proj"), layout, width, width, scheme),
            fc1: Linear::new(site("mlp.fc1"), layout, width, mlp, scheme),
            fc2: Linear::new(site("mlp.fc2"), layout, mlp, width, scheme),
            norm1,
            norm2,
            scales,
            heads,
            gelu,
        }
    }

    pub(super) fn forward(&self, weights: &Weights, stream: &Stream, batch: usize) -> Result<(Stream, BlockSaved)> {
        let (attention_input, norm1) = self.norm1.forward(weights, stream, self.qkv.precision())?;
        let qkv = self.qkv.forward(weights, &attention_input, self.attention.precision())?;
        let (context, attention) =
            self.attention.attention(&qkv, batch, self.heads, &Mask::default(), self.proj.precision())?;
        let branch = self.proj.forward(weights, &context, self.proj.precision())?;
        let stream = Stream { sum: norm1.stream.clone(), branch: Some(branch), branch_scale: self.scales[0] };

        let (mlp_input, norm2) = self.norm2.forward(weights, &stream, self.fc1.precision())?;
        let parameters = self.fc1.parameters(weights, self.fc2.precision());
        let (hidden, activated) = self.fc1.site().linear_gelu(&mlp_input, parameters, self.gelu, self.fc2.site())?;
        let branch = self.fc2.forward(weights, &activated, self.fc2.precision())?;
        let stream = Stream { sum: norm2.stream.clone(), branch: Some(branch), branch_scale: self.scales[1] };
        Ok((stream, BlockSaved { norm1, attention_input, attention, context, norm2, mlp_input, hidden }))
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
        let bias = gradients.sink_if_trained(self.fc1.bias)?;
        let (grad, activated) = self.fc2.site().linear_gelu_backward(
            &after.branch,
            weights.get(self.fc2.weight, self.fc2.precision()),
            (&saved.hidden, self.gelu),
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
