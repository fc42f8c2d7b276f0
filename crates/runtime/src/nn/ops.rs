//! The ops that have no weights.

use std::fmt;

use candle_core::shape::Dim;
use candle_core::{D, Tensor};
use candle_nn::VarBuilder;

use super::attention::{Attend, Mask};
use super::binding::site_of;
use super::function::{Function, apply, rows};
use crate::ops::{self, Gelu};
use crate::pass::Direction::{Backward, Forward};
use crate::site::Site;
use crate::{Precision, Result};

/// A module's ops that have no weights. They need a module because that is what is pinned and reported.
///
/// ```
/// use candle_core::{D, DType, Tensor};
/// use sconce_runtime::{Runtime, nn};
///
/// let runtime = Runtime::options().open()?;
/// let ops = nn::Ops::new(nn::Variables::new(&runtime, 0).builder().pp("scores"))?;
/// let x = Tensor::ones((2, 3, 4), DType::F32, runtime.device())?;
/// let weights = ops.softmax(&ops.matmul(&x, &x.t()?)?, D::Minus1)?;
/// assert_eq!(weights.dims(), [2, 3, 3]);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Ops(pub(super) Site);

impl fmt::Debug for Ops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ops").field(&self.0.path()).finish()
    }
}

impl Ops {
    /// Those of the module whose path is the prefix of `weights`.
    pub fn new(weights: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self(site_of(&weights)?))
    }

    /// `a b` for `[.., m, k]` and `[.., k, n]`, whose leading axes are broadcast.
    pub fn matmul(&self, a: &Tensor, b: &Tensor) -> candle_core::Result<Tensor> {
        let misfit = || self.0.refuse(format!("cannot multiply {:?} by {:?}", a.dims(), b.dims()));
        let ([a_batch @ .., m, k], [b_batch @ .., b_rows, n]) = (a.dims(), b.dims()) else {
            return Err(misfit().into());
        };
        let batch = candle_core::Shape::from(a_batch).broadcast_shape_binary_op(&b_batch.into(), "matmul");
        let batch = batch.ok().filter(|_| k == b_rows).ok_or_else(misfit)?;
        let expand = |matrices: &Tensor, sides: [usize; 2]| match [batch.dims(), &sides].concat() {
            shape if shape == matrices.dims() => Ok(matrices.clone()),
            shape => matrices.broadcast_as(shape),
        };
        Ok(apply(Product(self.0.clone()), &[&expand(a, [*m, *k])?, &expand(b, [*k, *n])?])?)
    }

    /// The softmax along `dim`, computed in f32. Unlike candle's `softmax_last_dim`, it has a gradient.
    pub fn softmax(&self, x: &Tensor, dim: impl Dim) -> candle_core::Result<Tensor> {
        let dim = dim.to_index(x.shape(), "softmax")?;
        let function = Softmax { site: self.0.clone(), mask: ops::Mask::default() };
        apply(function, &[&x.transpose(dim, D::Minus1)?])?.transpose(dim, D::Minus1)
    }

    /// GELU's tanh form, as `Tensor::gelu`.
    pub fn gelu(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Ok(apply(Activation { site: self.0.clone(), form: Gelu::Tanh }, &[x])?)
    }

    /// The exact GELU, as `Tensor::gelu_erf` and PyTorch's default.
    pub fn gelu_erf(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Ok(apply(Activation { site: self.0.clone(), form: Gelu::Erf }, &[x])?)
    }

    /// PyTorch's `scaled_dot_product_attention`, over `[batch, heads, tokens, head_dim]`.
    ///
    /// If all three have one shape it is fused, and keeps no scores.
    pub fn attention(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        mask: &Mask,
    ) -> candle_core::Result<Tensor> {
        let site = &self.0;
        let shapes = [queries, keys, values].map(Tensor::dims);
        let misfit =
            || site.refuse(format!("attention takes three of [batch, heads, tokens, head_dim], not {shapes:?}"));
        let [&[batch, heads, tokens, head_dim], &[_, _, key_count, _], &[_, _, _, value_dim]] = shapes else {
            return Err(misfit().into());
        };
        if shapes[1] != [batch, heads, key_count, head_dim] || shapes[2] != [batch, heads, key_count, value_dim] {
            return Err(misfit().into());
        }
        let mask = mask.for_keys(site, batch, key_count)?;
        if (tokens, head_dim) != (key_count, value_dim) {
            let scores = self.matmul(&(queries / (head_dim as f64).sqrt())?, &keys.t()?)?;
            return self.matmul(&apply(Softmax { site: site.clone(), mask }, &[&scores])?, values);
        }
        let by_token = [queries.transpose(1, 2)?, keys.transpose(1, 2)?, values.transpose(1, 2)?];
        let packed = Tensor::cat(&by_token, 2)?.reshape((batch * tokens, 3 * heads * head_dim))?;
        let context = apply(Attend { site: site.clone(), batch, heads, mask }, &[&packed])?;
        context.reshape((batch, tokens, heads, head_dim))?.transpose(1, 2)
    }
}

/// The product of two batches of matrices that have the same leading axes.
struct Product(Site);

/// `[batch, rows, columns]`, without a copy if `matrices` is contiguous or its transpose is.
fn flatten_batch(matrices: &Tensor) -> Result<Tensor> {
    let flatten = |matrices: &Tensor| matrices.reshape(((), matrices.dim(D::Minus2)?, matrices.dim(D::Minus1)?));
    if matrices.is_contiguous() { Ok(flatten(matrices)?) } else { Ok(flatten(&matrices.t()?)?.t()?) }
}

impl Function for Product {
    type Saved = [Tensor; 2];

    fn site(&self) -> &Site {
        &self.0
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, [Tensor; 2])> {
        let a = self.0.operand(&flatten_batch(&inputs[0])?)?;
        let b = self.0.operand(&flatten_batch(&inputs[1])?)?;
        let c = self.0.matmul(&a, &b, Forward)?;
        let leading = &inputs[0].dims()[..inputs[0].rank() - 1];
        Ok((c.reshape([leading, &[b.dim(2)?]].concat())?, [a, b]))
    }

    fn backward(
        &self,
        [a, b]: &[Tensor; 2],
        _: &Tensor,
        grad: &Tensor,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let grad = self.0.operand(&flatten_batch(grad)?)?;
        let mut grads = vec![None; 2];
        if wanted[0] {
            grads[0] = Some(self.0.matmul(&grad, &b.t()?, Backward)?);
        }
        if wanted[1] {
            grads[1] = Some(self.0.matmul(&a.t()?, &grad, Backward)?);
        }
        Ok(grads)
    }
}

/// The softmax along the last axis.
struct Softmax {
    site: Site,
    mask: ops::Mask,
}

impl Function for Softmax {
    type Saved = ();

    fn site(&self) -> &Site {
        &self.site
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, ())> {
        let scores = self.site.cast(&inputs[0], Precision::F32)?;
        Ok((self.site.masked_softmax(&scores, scores.dim(D::Minus1)?, &self.mask, Precision::F32)?, ()))
    }

    fn backward(&self, (): &(), probabilities: &Tensor, grad: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let grad = self.site.cast(grad, Precision::F32)?;
        Ok(vec![Some(self.site.softmax_backward(&grad, probabilities, grad.dim(D::Minus1)?)?)])
    }
}

struct Activation {
    site: Site,
    form: Gelu,
}

impl Function for Activation {
    /// The input.
    type Saved = Tensor;

    fn site(&self) -> &Site {
        &self.site
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Tensor)> {
        let x = self.site.cast(&inputs[0], Precision::F32)?;
        Ok((self.site.gelu(&x, self.form, Precision::F32)?, x))
    }

    fn backward(&self, x: &Tensor, _: &Tensor, grad: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let grad = self.site.cast(grad, Precision::F32)?;
        Ok(vec![Some(self.site.gelu_backward(&rows(&grad)?, &rows(x)?, self.form, None)?.0)])
    }
}
