//! Multi-head self-attention with its two projections, as one op.

use std::fmt;

use candle_core::{DType, Module, Tensor};
use candle_nn::VarBuilder;

use super::binding::site_of;
use super::function::{Function, rows, with_leading_axes};
use super::linear::{Linear, Operands, linear};
use super::norm::LayerNorm;
use super::residual::Branch;
use crate::ops::{self, AttentionSaved};
use crate::site::Site;
use crate::{Precision, Result};

/// Which keys each query attends to. The default is all of them. A query that is left none gives zeros.
#[derive(Clone, Debug, Default)]
pub struct Mask {
    causal: bool,
    padding: Option<Tensor>,
}

impl Mask {
    /// Query `i` attends to keys `0..=i`, as with PyTorch's `is_causal`.
    pub fn causal() -> Self {
        Self { causal: true, padding: None }
    }

    /// Also hides the keys where `keep`, of `[batch, keys]`, is 0. That is transformers' `attention_mask`.
    #[must_use]
    pub fn with_padding(self, keep: &Tensor) -> Self {
        Self { padding: Some(keep.detach()), ..self }
    }

    /// The kernels' form of it.
    pub(super) fn for_keys(&self, site: &Site, batch: usize, keys: usize) -> Result<ops::Mask> {
        let padding = match &self.padding {
            Some(keep) if keep.dims() != [batch, keys] => {
                return Err(site.refuse(format!("expected a padding mask of [{batch}, {keys}], not {:?}", keep.dims())));
            }
            Some(keep) => Some(keep.to_dtype(DType::F32)?.contiguous()?.to_device(site.runtime.device())?),
            None => None,
        };
        Ok(ops::Mask { causal: self.causal, padding })
    }
}

/// [`SelfAttention`] over tokens of `width` values. Its modules are `qkv`, `core` and `proj`.
pub fn self_attention(width: usize, heads: usize, weights: VarBuilder) -> candle_core::Result<SelfAttention> {
    let core = site_of(&weights.pp("core"))?;
    if heads == 0 || !width.is_multiple_of(heads) {
        return Err(core.refuse(format!("a width of {width} does not divide into {heads} heads")).into());
    }
    let qkv = linear(width, 3 * width, weights.pp("qkv"))?;
    Ok(SelfAttention { qkv, core, proj: linear(width, width, weights.pp("proj"))?, heads })
}

/// What PyTorch's `MultiheadAttention` does to `[batch, tokens, width]`, with the weights laid out as timm has them.
///
/// It is faster than its parts: queries, keys and values stay in the runtime's type, and out of candle's graph.
#[derive(Clone)]
pub struct SelfAttention {
    qkv: Linear,
    core: Site,
    proj: Linear,
    heads: usize,
}

impl fmt::Debug for SelfAttention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { qkv, proj, heads, .. } = self;
        f.debug_struct("SelfAttention").field("qkv", qkv).field("proj", proj).field("heads", heads).finish()
    }
}

impl SelfAttention {
    /// Like `forward`, with some keys hidden.
    pub fn forward_masked(&self, x: &Tensor, mask: &Mask) -> candle_core::Result<Tensor> {
        Ok(self.branch(x, mask)?.forward(x)?)
    }

    /// `x + self(norm(x))` as one op, which is faster again. `norm` is a [`LayerNorm`] or an `RmsNorm`.
    pub fn forward_residual(
        &self,
        x: &Tensor,
        norm: &impl AsRef<LayerNorm>,
        mask: &Mask,
    ) -> candle_core::Result<Tensor> {
        Ok(self.branch(x, mask)?.forward_residual(x, norm.as_ref())?)
    }

    fn branch(&self, x: &Tensor, mask: &Mask) -> Result<Branch<'_, Projected>> {
        let Self { qkv, core, proj, heads } = self;
        let &[batch, tokens, _] = x.dims() else {
            return Err(core.refuse(format!("expected [batch, tokens, width], not {:?}", x.dims())));
        };
        qkv.check(x)?;
        let attend = Attend { site: core.clone(), batch, heads: *heads, mask: mask.for_keys(core, batch, tokens)? };
        let function = Projected { qkv: qkv.site.clone(), attend, proj: proj.site.clone() };
        Ok(Branch { function, entry: &qkv.site, parameters: qkv.parameters().chain(proj.parameters()).collect() })
    }
}

impl Module for SelfAttention {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.forward_masked(x, &Mask::default())
    }
}

/// Attention from rows of `[3, heads, head_dim]` to rows of `[heads, head_dim]`.
pub(super) struct Attend {
    pub(super) site: Site,
    pub(super) batch: usize,
    pub(super) heads: usize,
    pub(super) mask: ops::Mask,
}

impl Function for Attend {
    type Saved = AttentionSaved;

    fn site(&self) -> &Site {
        &self.site
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, AttentionSaved)> {
        // The fused kernels write their own type only.
        let Self { site, batch, heads, mask } = self;
        let (context, saved) = site.attention(&inputs[0], *batch, *heads, mask, site.precision())?;
        // A copy, since `saved` holds the original.
        let output = self.site.unfilled(context.shape(), Precision::F32)?;
        self.site.copy(&context, &output)?;
        Ok((output, saved))
    }

    fn backward(&self, saved: &AttentionSaved, _: &Tensor, grad: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(self.site.attention_backward(grad, saved, self.site.precision(), None)?)])
    }
}

/// [`Attend`] between two linear layers, of an input and each layer's weight and bias.
struct Projected {
    qkv: Site,
    attend: Attend,
    proj: Site,
}

struct Saved {
    qkv: Operands,
    attention: AttentionSaved,
    proj: Operands,
}

impl Function for Projected {
    type Saved = Saved;

    fn site(&self) -> &Site {
        &self.proj
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Saved)> {
        let core = &self.attend.site;
        let qkv = Operands::round(&self.qkv, &inputs[0], &inputs[1])?;
        let packed = self.qkv.linear(&qkv.x, &qkv.weight, Some(&inputs[2]), core.precision())?;
        let Attend { batch, heads, mask, .. } = &self.attend;
        let (context, attention) = core.attention(&packed, *batch, *heads, mask, self.proj.precision())?;
        let proj = Operands::round(&self.proj, &context, &inputs[3])?;
        let y = self.proj.linear(&proj.x, &proj.weight, Some(&inputs[4]), Precision::F32)?;
        Ok((with_leading_axes(&y, &inputs[0])?, Saved { qkv, attention, proj }))
    }

    fn backward(&self, saved: &Saved, _: &Tensor, grad: &Tensor, wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let core = &self.attend.site;
        let Saved { qkv, attention, proj } = saved;
        let grad = self.proj.cast(&rows(grad)?, self.proj.precision())?;
        let context_grad = self.proj.linear_input_gradient(&grad, &proj.weight, core.precision())?;
        let qkv_bias = qkv.bias_sink(&self.qkv)?;
        let packed_grad = core.attention_backward(&context_grad, attention, self.qkv.precision(), Some(&qkv_bias))?;
        let mut grads = vec![None, None, Some(qkv_bias.tensor), None, Some(proj.bias_gradient(&self.proj, &grad)?)];
        if wanted[0] {
            grads[0] = Some(self.qkv.linear_input_gradient(&packed_grad, &qkv.weight, Precision::F32)?);
        }
        if wanted[1] {
            grads[1] = Some(qkv.weight_gradient(&self.qkv, &packed_grad)?);
        }
        if wanted[3] {
            grads[3] = Some(proj.weight_gradient(&self.proj, &grad)?);
        }
        Ok(grads)
    }
}
