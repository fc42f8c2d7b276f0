//! The weights of a transformers folder: where each module is, in the layouts that people save.

use std::collections::HashMap;

use sconce_runtime::Result;
use sconce_runtime::ops::Matrix;
use sconce_runtime::weights::{WeightFile, shard_names};
use serde_json::Value;

use super::tensors::Tensors;
use super::{Unread, bitsandbytes, fp8, zero_point};
use crate::qwen3::Qwen3Config;
use crate::qwen3::adapter::misplaced;
use crate::qwen3::config::Method;
use crate::source::ModelSource;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub(super) struct Folder {
    pub tensors: Tensors,
    /// Each tensor that holds a projection of all of a layer's experts, one expert after the other.
    fused: HashMap<String, Matrix>,
    num_experts: usize,
    method: Option<Method>,
}

impl Folder {
    /// `json` is the `config.json` that `config` was read from.
    pub fn open(source: &ModelSource, json: &Value, config: &Qwen3Config) -> Result<Self> {
        misplaced::refuse_files(source)?;
        let file = match json["transformers_weights"].as_str() {
            Some(name) => named_weights(source, name)?,
            None => source.weights()?,
        };
        misplaced::refuse_tensors(&file)?;
        let tensors = Tensors::new(file)?;
        let fused = fused_experts(&tensors, config)?;
        let num_experts = config.moe.as_ref().map_or(0, |moe| moe.num_experts);
        Ok(Self { tensors, fused, num_experts, method: config.quantised_by })
    }

    /// Whether the head is the embedding, and a notice if the config's `tie_word_embeddings` does not say that.
    pub fn is_tied(&self, stated: Option<bool>) -> Result<(bool, Option<String>)> {
        let embedding = format!("{EMBEDDING}.weight");
        let head = format!("{HEAD}.weight");
        if self.tensors.has(&format!("{HEAD}.qweight")) {
            return Ok((false, None));
        }
        let (stored, missing) = match (self.tensors.has(&embedding), self.tensors.has(&head)) {
            (true, false) => (embedding, head),
            (false, true) => (head, embedding),
            (true, true) if stated == Some(true) => {
                if self.are_equal(&embedding, &head)? {
                    return Ok((true, None));
                }
                let notice = format!(
                    "config.json sets tie_word_embeddings, but the stored {head} differs from {embedding}. \
                     As in transformers, the stored head is used. Set tie_word_embeddings to false to confirm it"
                );
                return Ok((false, Some(notice)));
            }
            _ => return Ok((false, None)),
        };
        match stated {
            Some(true) => Ok((true, None)),
            // transformers 4 can leave the key out when it is true.
            None => {
                let notice = format!(
                    "config.json has no tie_word_embeddings and the weights have no {missing}, so {stored} is used \
                     for both. Set tie_word_embeddings to true to confirm it"
                );
                Ok((true, Some(notice)))
            }
            Some(false) => {
                let cause =
                    format!("it has no tensor named {missing}, and config.json sets tie_word_embeddings to false");
                Err(self
                    .tensors
                    .error(cause)
                    .advise("Save the whole model, or set the key to true if the two are tied"))
            }
        }
    }

    fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        let layout = |name| self.tensors.info(name).map(|info| (info.dtype, &info.shape));
        Ok(layout(first) == layout(second) && self.tensors.bytes(first)? == self.tensors.bytes(second)?)
    }

    /// The module that `module` is stored as. A tied model may have kept either of its two names.
    fn stored_as<'a>(&self, module: &'a str) -> &'a str {
        let has = |module: &str| self.tensors.has(&format!("{module}.weight"));
        if module == EMBEDDING && !has(EMBEDDING) && has(HEAD) { HEAD } else { module }
    }

    /// The fused tensor that holds the expert's projection `module`, and which of its equal parts that is.
    fn fused_part(&self, module: &str) -> Option<(String, usize)> {
        let (mlp, rest) = module.split_once(".experts.")?;
        let (expert, projection) = rest.split_once('.')?;
        let expert = expert.parse().ok().filter(|&expert| expert < self.num_experts)?;
        let (tensor, part) = match projection {
            "gate_proj" => ("gate_up_proj", 2 * expert),
            "up_proj" => ("gate_up_proj", 2 * expert + 1),
            _ => (projection, expert),
        };
        let name = format!("{mlp}.experts.{tensor}");
        self.fused.contains_key(&name).then_some((name, part))
    }

    pub fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Unread> {
        if let Some((name, part)) = self.fused_part(module) {
            let [rows, _] = shape;
            return Ok(self.fused[&name].rows(part * rows..(part + 1) * rows).into());
        }
        let module = self.stored_as(module);
        let quantised = match self.method {
            Some(Method::Fp8(block)) => fp8::matrix(&self.tensors, module, shape, block)?,
            Some(Method::ZeroPoint(packing)) => zero_point::matrix(&self.tensors, module, shape, packing)?,
            Some(Method::Bitsandbytes) | None => bitsandbytes::matrix(&self.tensors, module, shape)?.map(Unread::from),
        };
        match quantised {
            Some(quantised) => Ok(quantised),
            None => self.tensors.matrix(&format!("{module}.weight"), &shape).map(Unread::from),
        }
    }

    pub fn gains(&self, module: &str, len: usize) -> Result<Vec<f32>> {
        let name = format!("{module}.weight");
        self.tensors.shaped(&name, &[len])?;
        self.tensors.floats(&name)
    }

    /// The tensors that reading `module` accounts for.
    pub fn tensors_of(&self, module: &str) -> Vec<String> {
        if let Some((name, _)) = self.fused_part(module) {
            return vec![name];
        }
        let stored = self.stored_as(module);
        let mut names = match self.method {
            Some(Method::Fp8(_)) => fp8::state_tensors(&self.tensors, stored),
            Some(Method::ZeroPoint(_)) => zero_point::state_tensors(&self.tensors, stored),
            Some(Method::Bitsandbytes) | None => bitsandbytes::state_tensors(stored),
        };
        names.push(format!("{module}.weight"));
        if module == EMBEDDING {
            // It is either the same matrix, or read as the head.
            names.push(format!("{HEAD}.weight"));
        }
        names
    }
}

/// The weight file or shard index that the config names.
fn named_weights(source: &ModelSource, name: &str) -> Result<WeightFile> {
    let path = source.file(name).map_err(|error| error.within("config.json: transformers_weights"))?;
    if name.ends_with(".json") {
        let folder = name.rfind('/').map_or("", |slash| &name[..=slash]);
        for shard in shard_names(&path)? {
            source.file(&format!("{folder}{shard}"))?;
        }
    }
    WeightFile::open(path)
}

/// transformers 5 keeps a layer's experts in two tensors, and saves them so from a `state_dict`.
fn fused_experts(tensors: &Tensors, config: &Qwen3Config) -> Result<HashMap<String, Matrix>> {
    let mut fused = HashMap::new();
    for layer in 0..config.num_hidden_layers {
        let Some(moe) = config.experts_in(layer) else { continue };
        let gate_up = [moe.num_experts, 2 * moe.moe_intermediate_size, config.hidden_size];
        let down = [moe.num_experts, config.hidden_size, moe.moe_intermediate_size];
        for (projection, shape) in [("gate_up_proj", gate_up), ("down_proj", down)] {
            let name = format!("model.layers.{layer}.mlp.experts.{projection}");
            if tensors.has(&name) {
                let matrix = tensors.matrix(&name, &shape)?;
                fused.insert(name, matrix);
            }
        }
    }
    Ok(fused)
}
