//! Guarded layers for any candle model.
//!
//! They work under candle's autograd, and every product in them, forward and backward, goes through the runtime. The
//! constructors are candle-nn's, and a layer's path is the prefix of its `VarBuilder`. That builder must come from
//! [`Variables`] or [`bind`], which is how a layer finds its runtime.
//!
//! ```
//! use candle_core::{DType, Module, Tensor};
//! use sconce_runtime::{Runtime, nn};
//!
//! let runtime = Runtime::options().open()?;
//! let variables = nn::Variables::new(&runtime, 0);
//! let norm = nn::layer_norm(8, 1e-5, variables.builder().pp("norm"))?;
//! let head = nn::linear(8, 2, variables.builder().pp("head"))?;
//! let x = Tensor::ones((4, 8), DType::F32, runtime.device())?;
//! let gradients = head.forward(&norm.forward(&x)?)?.sqr()?.mean_all()?.backward()?;
//! assert!(gradients.get(norm.weight()).is_some());
//! # Ok::<(), sconce_runtime::Error>(())
//! ```
//!
//! Keep weights and inputs in f32. A layer multiplies in the runtime's type, and returns its input's.

mod attention;
mod binding;
mod conv;
mod embedding;
mod function;
mod gradients;
mod graph;
mod linear;
mod mlp;
mod norm;
mod ops;
mod residual;
mod variables;

pub use attention::{Mask, SelfAttention, self_attention};
pub use binding::bind;
pub use candle_nn::{Conv1dConfig, Conv2dConfig, LayerNormConfig, Module, VarBuilder};
pub use conv::{Conv1d, Conv2d, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias};
pub use embedding::{Embedding, embedding};
pub use function::no_grad;
#[doc(hidden)]
pub use gradients::require_none_missing;
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use mlp::{Mlp, mlp};
pub use norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use ops::Ops;
pub use variables::Variables;
