//! An adapter among a model's own files is refused. Running the model without it would give another model's answers.

use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};

use super::{CONFIG, WEIGHTS};
use crate::source::ModelSource;

const MERGE: &str = "Or merge it with PEFT's `merge_and_unload()` and save the result to a new folder";

/// Fails if the model's files include an adapter.
pub(in crate::qwen3) fn refuse_files(source: &ModelSource) -> Result<()> {
    // Asking the Hub for an adapter's weights would download them.
    let weights = if source.is_folder() { &WEIGHTS[..] } else { &[] };
    for name in [CONFIG].iter().chain(weights) {
        if source.optional_file(name)?.is_some() {
            let error = Error::input(format!("{source} holds a LoRA or other PEFT adapter ({name})"));
            let apart = format!("Give a model that has no adapter_* files, and add --adapter {source}");
            return Err(error.advise(apart).advise(MERGE));
        }
    }
    Ok(())
}

/// Fails if the weights were saved with an adapter's among them.
pub(in crate::qwen3) fn refuse_tensors(file: &WeightFile) -> Result<()> {
    match file.tensors().iter().find(|tensor| tensor.name.contains(".lora_")) {
        Some(tensor) => {
            let cause = format!("it holds a LoRA adapter ({:?}) among its weights", tensor.name);
            Err(Error::reading(file.path(), cause).advise("Save the adapter apart, for --adapter").advise(MERGE))
        }
        None => Ok(()),
    }
}
