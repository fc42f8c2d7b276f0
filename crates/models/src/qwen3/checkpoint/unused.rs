//! Tensors that a checkpoint has and the model does not read.

use std::collections::HashSet;
use std::path::Path;

use sconce_runtime::{Error, Result};

use super::{Checkpoint, Store, gguf};
use crate::qwen3::config::some_of;

/// How a format names the model's parts.
struct Layout {
    block: &'static str,
    others: [&'static str; 3],
}

const TRANSFORMERS: Layout =
    Layout { block: "model.layers.", others: ["model.embed_tokens.", "model.norm.", "lm_head."] };
const GGUF: Layout = Layout { block: "blk.", others: ["token_embd.", "output_norm.", "output."] };

impl Layout {
    fn layer(&self, name: &str) -> Option<usize> {
        name.strip_prefix(self.block)?.split('.').next()?.parse().ok()
    }
}

impl Checkpoint {
    /// Accounts for every tensor, given the `modules` that were read.
    ///
    /// One inside a part that runs, such as a bias, would change the result and is refused. Others get a notice.
    pub(in crate::qwen3) fn check_unused(&self, modules: &[String]) -> Result<Vec<String>> {
        let layers = self.config.num_hidden_layers;
        match &self.store {
            Store::Folder(folder) => {
                let used = modules.iter().flat_map(|module| folder.tensors_of(module)).collect();
                check(folder.tensors.file.path(), &folder.tensors.names(), &used, &TRANSFORMERS, layers)
            }
            Store::Gguf(file) => {
                let used = modules.iter().map(|module| gguf::locate(module).0).collect();
                let names: Vec<_> = file.tensors().map(|tensor| (tensor.name, Some(tensor.name))).collect();
                check(file.path(), &names, &used, &GGUF, layers)
            }
            Store::Random(..) => Ok(Vec::new()),
        }
    }
}

/// `names` has each tensor's stored name, and its name in `layout` if it has one.
fn check(
    path: &Path,
    names: &[(&str, Option<&str>)],
    used: &HashSet<String>,
    layout: &Layout,
    layers: usize,
) -> Result<Vec<String>> {
    let mut inside = Vec::new();
    let mut deeper = Vec::new();
    let mut outside = Vec::new();
    for &(stored, name) in names {
        let name = name.unwrap_or_default();
        // Older transformers saved the rotary frequencies, which follow from the config.
        if used.contains(name) || name.ends_with("rotary_emb.inv_freq") {
            continue;
        }
        match layout.layer(name) {
            Some(layer) if layer >= layers => deeper.push(stored),
            Some(_) => inside.push(stored),
            None if layout.others.iter().any(|part| name.starts_with(part)) => inside.push(stored),
            None => outside.push(stored),
        }
    }
    if !inside.is_empty() {
        let cause = format!("the model that the config describes has no place for {}", some_of(&inside));
        return Err(Error::reading(path, cause).advise("Check that the config and the weights are of one model"));
    }
    let path = path.display();
    let mut notices = Vec::new();
    if !deeper.is_empty() {
        notices.push(format!(
            "{path} has more layers than the {layers} that num_hidden_layers or block_count asks for. Not used: {}",
            some_of(&deeper)
        ));
    }
    if !outside.is_empty() {
        notices.push(format!("{path} has tensors outside the language model. Not used: {}", some_of(&outside)));
    }
    Ok(notices)
}
