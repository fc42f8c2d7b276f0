//! The guarded ops that Sconce's own models are built from. Internal: they change as the kernels are fused.

use candle_core::{Shape, Tensor};
pub use sconce_kernels::gpu::{SideStream, Workspace};
pub use sconce_kernels::ops::adamw::{AdamW, AdamWBuffers};
pub use sconce_kernels::ops::causal::{ForwardBatch, Heads, Rotation, Sequences, Span};
pub use sconce_kernels::ops::columns::Sink;
pub use sconce_kernels::ops::decoder::RmsNorm;
pub use sconce_kernels::ops::distance::FeatureDistance;
pub use sconce_kernels::ops::experts::{Routes, Routing, Stack, Visit};
pub use sconce_kernels::ops::gather::Gather;
pub use sconce_kernels::ops::gelu::Gelu;
pub use sconce_kernels::ops::im2col::{Axis, Convolution, Reduction, Slide};
pub use sconce_kernels::ops::layer_norm::{LayerNorm, LayerNormBackward, NormSaved};
pub use sconce_kernels::ops::matrix::{Bytes, Format, Matrix};
pub use sconce_kernels::ops::patches::{Distance, MAX_CHANNELS, PatchLoss, Patchify, bicubic_taps};
pub use sconce_kernels::ops::pick::{Draw, Pick, Picked};
pub use sconce_kernels::ops::pictures::{Augmentation, Resample, Tiling};
pub use sconce_kernels::ops::shortlist::Shortlist;
pub use sconce_kernels::ops::softmax::Mask;
pub use sconce_kernels::ops::strided::Arithmetic;
pub use sconce_kernels::ops::summary::Summary;
pub use sconce_kernels::ops::token_norm::TokenNorm;
pub use sconce_kernels::ops::windows::{Fold, Window};

pub use crate::dispatch::attention::AttentionSaved;
pub use crate::dispatch::project::Epilogue;
pub use crate::dispatch::replay::Replay;
pub use crate::site::Site;
pub use crate::unchecked::UncheckedSteps;
use crate::{Precision, Result};

/// Gives [`Site`] the kernels that hold no matrix product, with the module's path on their errors. One that the start-up
/// probe leaves out names its entry in the suite.
macro_rules! labelled_kernels {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $(where $entry:expr)?;)*) => {
        impl Site {
            $(
                #[doc = concat!("See [`sconce_kernels::Backend::", stringify!($name), "`].")]
                pub fn $name(&self, $($argument: $type),*) -> Result<$output> {
                    $(Option::from($entry).map_or(Ok(()), |entry| self.probe_kernel(entry))?;)?
                    self.labelled(|backend| backend.$name($($argument),*))
                }
            )*
        }
    };
}

fn has_blocks(parts: &[Matrix]) -> bool {
    parts.iter().any(|part| part.format().is_repacked())
}

labelled_kernels! {
    fn zeros(shape: impl Into<Shape>, precision: Precision) -> Tensor;
    fn address(tensor: &Tensor) -> usize;
    fn side_stream() -> SideStream;
    fn upload(values: Vec<f32>, shape: impl Into<Shape>, precision: Precision) -> Tensor;
    fn download(tensor: &Tensor) -> Vec<f32>;
    fn to_host(tensor: &Tensor) -> Tensor;
    fn overwrite_from_host(source: &Tensor, target: &Tensor) -> ();
    fn cast(x: &Tensor, precision: Precision) -> Tensor;
    fn copy(source: &Tensor, target: &Tensor) -> ();
    fn copy_strided(source: &Tensor, target: &Tensor) -> ();
    fn duplicate(x: &Tensor) -> Tensor;
    fn concatenate(parts: &[Tensor]) -> Tensor;
    fn combine(a: &Tensor, arithmetic: Arithmetic, b: &Tensor) -> Tensor;
    fn combine_with_number(a: &Tensor, arithmetic: Arithmetic, number: f64) -> Tensor;
    fn square_root(x: &Tensor) -> Tensor;
    fn summary(x: &Tensor) -> Summary;
    fn column_sums(x: &Tensor, sink: &Sink) -> ();
    fn sum_rows(x: &Tensor) -> Tensor;
    fn gather(gather: Gather) -> Tensor;
    fn gelu(x: &Tensor, form: Gelu, precision: Precision) -> Tensor where (form == Gelu::Tanh).then_some("tanh gelu");
    fn gelu_backward(gradient: &Tensor, x: &Tensor, form: Gelu, bias: Option<&Sink>) -> (Tensor, Tensor);
    fn layer_norm(norm: LayerNorm) -> (Tensor, NormSaved) where (!norm.centred).then_some("rms norm");
    fn layer_norm_backward(norm: LayerNormBackward) -> (Tensor, Tensor);
    fn patchify(images: &Tensor, settings: Patchify) -> Tensor where (settings.mean.len() != 3 || images.dtype().is_float()).then_some("bands");
    fn patch_loss(loss: PatchLoss) -> (Tensor, Option<Tensor>);
    fn add_noise(x: &Tensor, sigmas: &Tensor, seeds: &Tensor, precision: Precision) -> Tensor;
    fn quantise(matrix: &Matrix, format: Format) -> Matrix;
    fn place(parts: Vec<Matrix>) -> Vec<Matrix> where has_blocks(&parts).then_some("block formats");
    fn place_each(parts: Vec<Matrix>) -> Vec<Matrix> where has_blocks(&parts).then_some("block formats");
    fn swiglu(both: &Tensor, precision: Precision) -> Tensor;
    fn mix_experts(residual: &Tensor, outputs: &Tensor, routes: &Routes) -> Tensor;
    fn unpack(matrix: &Matrix, chosen: Option<&Tensor>, precision: Precision) -> Tensor;
    fn forward_batch(heads: Heads, sequences: Sequences, earlier: Option<ForwardBatch>) -> ForwardBatch;
    fn rotate(qkv: &Tensor, rotation: Rotation, batch: &ForwardBatch, layer: usize) -> Tensor;
    fn add_rows(target: &Tensor, source: &Tensor, rows: &Tensor, shares: &Tensor) -> ();
    fn shortlist(logits: &Tensor) -> Tensor;
    fn read_shortlists(records: &Tensor) -> Vec<Shortlist>;
    fn pick(logits: &Tensor, shortlists: &Tensor, picks: &[Pick]) -> Tensor where "pick";
    fn read_picks(records: &Tensor) -> Vec<Picked>;
    fn adamw(settings: AdamW, buffers: AdamWBuffers) -> ();
    fn unfold(x: &Tensor, window: Window, rectify: bool, precision: Precision) -> Tensor where "windows";
    fn im2col(images: &Tensor, convolution: Convolution, precision: Precision) -> Tensor where "im2col";
    fn col2im(gradient: &Tensor, convolution: Convolution) -> Tensor;
    fn slide(x: &Tensor, slide: Slide) -> Tensor where "sliding windows";
    fn rotate_heads(qkv: &Tensor, turns: &Tensor, precision: Precision) -> Tensor where "rotary heads";
    fn masked_softmax(scores: &Tensor, keys: usize, mask: &Mask, precision: Precision) -> Tensor;
    fn softmax_backward(gradient: &Tensor, probabilities: &Tensor, keys: usize) -> Tensor;
    fn fold(fold: Fold) -> Tensor;
    fn max_pool(x: &Tensor, size: [usize; 2]) -> Tensor where "windows";
    fn max_pool_backward(gradient: &Tensor, x: &Tensor, size: [usize; 2], total: &Tensor) -> ();
    fn feature_distance(distance: FeatureDistance) -> Option<Tensor> where "feature distance";
    fn resample(source: &Tensor, resample: Resample, precision: Precision) -> Tensor where "pictures";
    fn resample_backward(gradient: &Tensor, resample: Resample) -> Tensor;
    fn augment(pictures: &Tensor, size: [usize; 2], changes: &[Augmentation], backward: bool) -> Tensor where "pictures";
    fn token_norm(norm: TokenNorm, skip: Option<&Tensor>, precision: Precision) -> Tensor where "token norm";
    fn token_norm_backward(norm: TokenNorm, gradient: &Tensor, sinks: [Option<&Sink>; 3], precision: Precision) -> Tensor;
}
