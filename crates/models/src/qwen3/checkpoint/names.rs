//! Finds a model among the names that wrappers and training loops give its tensors.

use std::collections::{BTreeSet, HashMap};

use sconce_runtime::{Error, Result};

/// What `torch.compile`, DDP, FSDP, activation checkpointing, Lightning and PEFT put into a name, at any depth.
const WRAPPERS: [&str; 6] =
    ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "base_layer"];
/// Every model has this tensor once, so what comes before it is the prefix of the model's body.
const LANDMARK: &str = "layers.0.input_layernorm.weight";
const BODY: &str = "model.";
const HEAD: &str = "lm_head.";

/// Maps transformers' name for each tensor of the model to its stored name. Other tensors are left out.
pub(super) fn resolve(stored: &[&str]) -> Result<HashMap<String, String>> {
    let unwrapped: Vec<String> = stored.iter().map(|name| without_wrappers(name)).collect();
    let prefix = body_prefix(&unwrapped)?;
    let mut names = HashMap::new();
    for (stored, unwrapped) in stored.iter().zip(&unwrapped) {
        let Some(name) = standard_name(unwrapped, prefix) else { continue };
        if let Some(other) = names.insert(name, stored.to_string()) {
            let error = Error::input(format!("{other:?} and {stored:?} are two names for one tensor"));
            return Err(error.advise("Save only one of them"));
        }
    }
    Ok(names)
}

pub(in crate::qwen3) fn without_wrappers(name: &str) -> String {
    let parts: Vec<&str> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    parts.join(".")
}

fn is_whole(prefix: &str) -> bool {
    prefix.is_empty() || prefix.ends_with('.')
}

fn body_prefix(names: &[String]) -> Result<&str> {
    let found = names.iter().filter_map(|name| name.strip_suffix(LANDMARK));
    let prefixes: BTreeSet<&str> = found.filter(|prefix| is_whole(prefix)).collect();
    if prefixes.contains(BODY) {
        return Ok(BODY);
    }
    let mut prefixes = prefixes.into_iter();
    match (prefixes.next(), prefixes.next()) {
        (Some(first), Some(second)) => {
            let error = Error::input(format!("it holds more than one model, under {first:?} and {second:?}"));
            Err(error.advise("Save the one that you mean on its own"))
        }
        (only, _) => Ok(only.unwrap_or(BODY)),
    }
}

fn standard_name(name: &str, prefix: &str) -> Option<String> {
    // The head belongs to one of the modules around the body.
    if let Some((owner, rest)) = name.split_once(HEAD)
        && is_whole(owner)
        && prefix.starts_with(owner)
    {
        return Some(format!("{HEAD}{rest}"));
    }
    name.strip_prefix(prefix).map(|rest| format!("{BODY}{rest}"))
}
