//! PEFT's LoRA adapters. An update stays apart from the weights under it, so those may be quantised.

mod config;
pub(super) mod misplaced;

use std::collections::HashSet;
use std::sync::Arc;

use sconce_runtime::ops::{Format, Matrix};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};

use self::config::LoraConfig;
use super::Qwen3Config;
use super::checkpoint::{Tensors, without_wrappers};
use super::config::some_of;
use crate::source::ModelSource;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// Files that trainers save beside an adapter.
const NOT_READ: [&str; 3] = ["tokenizer.json", "chat_template.jinja", "generation_config.json"];

/// A LoRA adapter, opened but not yet read. [`Checkpoint::with_adapter`](super::Checkpoint::with_adapter) applies it.
#[derive(Clone)]
pub struct Adapter {
    config: LoraConfig,
    tensors: Arc<Tensors>,
    pub(super) notices: Vec<String>,
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Adapter").field(&self.tensors.file.path()).finish()
    }
}

/// What a layer adds to its products: `x downᵀ upᵀ`.
#[derive(Clone)]
pub(super) struct Update {
    pub(super) down: Vec<Matrix>,
    pub(super) up: Vec<Matrix>,
}

impl Update {
    pub(super) fn bytes(&self) -> usize {
        self.down.iter().chain(&self.up).map(Matrix::bytes).sum()
    }
}

impl Adapter {
    /// Opens what PEFT's `save_pretrained` wrote, downloading what is missing.
    pub fn from_source(source: &ModelSource) -> Result<Self> {
        let (config, notice) =
            LoraConfig::from_json(&source.json(CONFIG)?).map_err(|error| error.within(CONFIG).within(source))?;
        let found = WEIGHTS.iter().find_map(|name| source.optional_file(name).transpose()).transpose()?;
        let file = WeightFile::open(found.map_or_else(|| source.file(WEIGHTS[0]), Ok)?)?;
        if file.tensors().is_empty() {
            return Err(Error::reading(file.path(), "it holds no tensors").advise("Save the adapter again"));
        }
        let mut notices = Vec::from_iter(notice);
        let is_there = |name: &&str| source.is_folder() && source.optional_file(name).is_ok_and(|path| path.is_some());
        let beside: Vec<&str> = NOT_READ.into_iter().filter(is_there).collect();
        if !beside.is_empty() {
            notices.push(format!("{source} has {}, and the model's own are used", some_of(&beside)));
        }
        Ok(Self { config, tensors: Arc::new(Tensors::renamed(file, standard_name)?), notices })
    }

    /// The weights that take the place of `module`'s own, as those in `modules_to_save` do.
    pub(super) fn replacement(&self, module: &str) -> Option<(&Tensors, String)> {
        let name = format!("{module}.weight");
        self.tensors.has(&name).then_some((&*self.tensors, name))
    }

    /// One update for `modules`, which read the same `columns` and have so many rows each. `None` if it has none for them.
    pub(super) fn update(
        &self,
        model: &Qwen3Config,
        modules: &[(String, usize)],
        columns: usize,
    ) -> Result<Option<Update>> {
        let (mut downs, mut parts, mut top) = (Vec::new(), Vec::new(), 0);
        for (module, rows) in modules {
            let [down, up] = factor_names(module);
            if self.tensors.has(&down) || self.tensors.has(&up) {
                let (rank, scale) = self.config.rank_and_scale(module);
                if rank == 0 {
                    return Err(Error::input(format!("{CONFIG} gives {module} a rank of 0")));
                }
                let read = |name: &str, shape: [usize; 2]| {
                    self.tensors
                        .shaped(name, &shape)
                        .map_err(|error| error.advise("Use the model that it was trained on"))?;
                    self.tensors.floats(name)
                };
                let left = downs.len() / columns;
                downs.extend(read(&down, [rank, columns])?);
                let ups = read(&up, [*rows, rank])?;
                for (row, values) in ups.chunks(rank).enumerate() {
                    let values: Vec<f32> = values.iter().map(|value| value * scale).collect();
                    parts.push((top + model.stored_row(module, row), left, values));
                }
            }
            top += rows;
        }
        if downs.is_empty() {
            return Ok(None);
        }
        // Each module's rows read only its own ranks. A GPU loads eight values at once.
        let ranks = (downs.len() / columns).next_multiple_of(8);
        downs.resize(ranks * columns, 0.0);
        let mut ups = vec![0.0; top * ranks];
        for (row, left, values) in parts {
            ups[row * ranks + left..][..values.len()].copy_from_slice(&values);
        }
        Ok(Some(Update {
            down: vec![f32_matrix(&downs, [ranks, columns])?],
            up: vec![f32_matrix(&ups, [top, ranks])?],
        }))
    }

    /// Fails if it has a tensor that is neither an update of one of `layers` nor a replacement for one of `modules`.
    pub(super) fn check_unused(&self, layers: &[String], modules: &[String]) -> Result<()> {
        let mut used: HashSet<String> = layers.iter().flat_map(|module| factor_names(module)).collect();
        used.extend(modules.iter().map(|module| format!("{module}.weight")));
        let names = self.tensors.names().into_iter();
        let unused: Vec<&str> =
            names.filter(|(_, name)| !used.contains(name.unwrap_or_default())).map(|(stored, _)| stored).collect();
        if unused.is_empty() {
            return Ok(());
        }
        let error =
            self.tensors.error(format!("the model has no linear layer or other place for {}", some_of(&unused)));
        Err(error.advise("Check that it was trained on this model, or merge it with PEFT's `merge_and_unload()`"))
    }
}

fn factor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|factor| format!("{module}.lora_{factor}.weight"))
}

/// Without what PEFT adds to a name, on saving or in a `state_dict`.
fn standard_name(stored: &str) -> String {
    let name = without_wrappers(stored).replace(".default.", ".").replace(".modules_to_save.", ".");
    let name = name.strip_prefix("base_model.model.").unwrap_or(&name);
    if name.starts_with("layers.") { format!("model.{name}") } else { name.into() }
}

fn f32_matrix(values: &[f32], shape: [usize; 2]) -> Result<Matrix> {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Matrix::new(Format::F32, shape, Arc::new(bytes), Vec::new())
}
