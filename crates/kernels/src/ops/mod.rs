//! The ops. Each folder has the method of [`crate::Backend`], its CUDA source, and its f64 reference.

pub mod adamw;
pub mod attention;
pub(crate) mod cast;
pub mod columns;
pub mod gather;
pub(crate) mod gelu;
pub mod gemm;
pub mod layer_norm;
pub(crate) mod noise;
pub mod patches;
pub(crate) mod softmax;
pub mod summary;
