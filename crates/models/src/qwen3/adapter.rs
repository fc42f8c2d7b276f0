//! PEFT adapters are not applied. Running the base model in their place would give another model's answers.

use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};

use crate::source::ModelSource;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
const MERGE: &str = "Merge it with PEFT's `merge_and_unload()` and save the result to a new folder";

/// Fails if the model's files include an adapter.
pub(super) fn refuse_files(source: &ModelSource) -> Result<()> {
    // Asking the Hub for an adapter's weights would download them.
    let weights = if source.is_folder() { &WEIGHTS[..] } else { &[] };
    for name in [CONFIG].iter().chain(weights) {
        if source.optional_file(name)?.is_some() {
            let error =
                Error::input(format!("{source} holds a LoRA or other PEFT adapter ({name}), which is not supported"));
            return Err(error.advise(MERGE).advise("To run without it, use a folder that has no adapter_* files"));
        }
    }
    Ok(())
}

/// Fails if the weights were saved with an adapter's among them.
pub(super) fn refuse_tensors(file: &WeightFile) -> Result<()> {
    match file.tensors().iter().find(|tensor| tensor.name.contains(".lora_")) {
        Some(tensor) => {
            let cause = format!("it holds a LoRA adapter ({:?}), which is not supported", tensor.name);
            Err(Error::reading(file.path(), cause).advise(MERGE))
        }
        None => Ok(()),
    }
}
