//! GGUF's names and types.

use std::sync::Arc;

use candle_core::{DType, Device};
use sconce_runtime::gguf::{GgmlType, Gguf, Tensor};
use sconce_runtime::ops::{Format, Matrix};
use sconce_runtime::{Error, Result};

use super::expect_shape;

const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
];

/// The tensor that holds `module`, and which of its experts that is.
pub(super) fn locate(module: &str) -> (String, Option<usize>) {
    let rename =
        |name: &str| NAMES.iter().find(|(ours, _)| *ours == name).map_or(name, |(_, theirs)| theirs).to_owned();
    let Some((layer, name)) = module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) else {
        return (format!("{}.weight", rename(module)), None);
    };
    match name.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
        Some((expert, name)) => {
            (format!("blk.{layer}.{}_exps.weight", rename(&format!("mlp.{name}"))), expert.parse().ok())
        }
        None => (format!("blk.{layer}.{}.weight", rename(name)), None),
    }
}

fn shaped<'a>(file: &'a Gguf, name: &str, shape: &[usize]) -> Result<Tensor<'a>> {
    expect_shape(file.tensor(name), |tensor| tensor.shape, name, shape)
        .map_err(|cause| Error::reading(file.path(), cause))
}

const FORMATS: [(GgmlType, Format); 15] = [
    (GgmlType::F32, Format::F32),
    (GgmlType::BF16, Format::Bf16),
    (GgmlType::F16, Format::F16),
    (GgmlType::Q8_0, Format::Q8),
    (GgmlType::Q6_K, Format::Q6K),
    (GgmlType::Q5_K, Format::Q5K),
    (GgmlType::Q5_1, Format::Q5_1),
    (GgmlType::Q5_0, Format::Q5_0),
    (GgmlType::Q4_K, Format::Q4K),
    (GgmlType::Q4_1, Format::Q4_1),
    (GgmlType::Q4_0, Format::Q4_0),
    (GgmlType::IQ4_NL, Format::Iq4Nl),
    (GgmlType::IQ4_XS, Format::Iq4Xs),
    (GgmlType::Q3_K, Format::Q3K),
    (GgmlType::Q2_K, Format::Q2K),
];

fn format_of(file: &Gguf, tensor: Tensor) -> Result<Format> {
    let found = FORMATS.into_iter().find(|(stored, _)| *stored == tensor.ggml_type);
    found.map(|(_, format)| format).ok_or_else(|| {
        let cause = format!("{} is {}, which is not supported", tensor.name, tensor.ggml_type);
        let supported = FORMATS.map(|(stored, _)| stored.to_string()).join(", ");
        Error::reading(file.path(), cause)
            .advise(format!("Use a file, such as a Q4_K_M, whose tensors are {supported}"))
    })
}

struct Mapped(Arc<Gguf>, String);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        self.0.tensor(&self.1).map_or(&[], |tensor| tensor.bytes)
    }
}

pub(super) fn matrix(file: &Arc<Gguf>, module: &str, [rows, columns]: [usize; 2]) -> Result<Matrix> {
    let (name, expert) = locate(module);
    let stored = file.tensor(&name).and_then(|tensor| tensor.shape.first().copied());
    let experts = expert.map(|expert| stored.unwrap_or(0).max(expert + 1));
    let tensor = shaped(file, &name, &experts.into_iter().chain([rows, columns]).collect::<Vec<_>>())?;
    let (format, first) = (format_of(file, tensor)?, expert.unwrap_or(0) * rows);
    let all =
        Matrix::new(format, [experts.unwrap_or(1) * rows, columns], Arc::new(Mapped(file.clone(), name)), Vec::new())?;
    Ok(all.rows(first..first + rows))
}

pub(super) fn gains(file: &Gguf, module: &str, len: usize) -> Result<Vec<f32>> {
    let tensor = shaped(file, &locate(module).0, &[len])?;
    let quantised = || Error::reading(file.path(), format!("the norm {} is quantised", tensor.name));
    let dtype = format_of(file, tensor)?.precision().ok_or_else(quantised)?.dtype();
    Ok(candle_core::Tensor::from_raw_buffer(tensor.bytes, dtype, &[len], &Device::Cpu)?
        .to_dtype(DType::F32)?
        .to_vec1()?)
}
