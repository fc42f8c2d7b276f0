//! The ops. Each folder has the method of [`crate::Backend`], its CUDA source, and its f64 reference.

pub mod adamw;
pub mod attention;
pub(crate) mod cast;
pub mod causal;
pub mod checksum;
pub mod columns;
pub mod decoder;
pub mod distance;
pub mod experts;
pub mod gather;
pub mod gelu;
pub mod gelu_product;
pub mod gemm;
pub mod im2col;
pub mod layer_norm;
pub mod matrix;
pub(crate) mod noise;
pub mod patches;
pub mod pictures;
pub mod project;
pub mod shortlist;
pub mod softmax;
pub mod strided;
pub mod summary;
pub mod token_norm;
pub mod windows;
