//! Finds an encoder or a decoder in a weight file, whatever its layout and wrappers, and loads it strictly.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Device, Tensor};
use sconce_runtime::weights::{TensorInfo, WeightFile};
use sconce_runtime::{Error, Result, Runtime};

use super::names::Naming;
use crate::vision::{Architecture, EncoderConfig, WeightSet, latents};
use sconce_runtime::parameters::Spec;

/// What other ViTs have between their patches and their first block.
const FOREIGN: [&str; 5] =
    ["embeddings.register_tokens", "register_tokens", "reg_token", "norm_pre.", "patch_embed.norm."];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Encoder,
    Decoder,
}

impl Part {
    pub(super) fn of(spec: &Spec) -> Self {
        if spec.name.starts_with("decoder.") { Self::Decoder } else { Self::Encoder }
    }

    fn name(self) -> &'static str {
        if self == Self::Encoder { "encoder" } else { "decoder" }
    }
}

/// A file's tensors by name, without what `DistributedDataParallel` and `torch.compile` insert.
pub(super) fn unwrapped(file: &WeightFile) -> BTreeMap<String, &TensorInfo> {
    let clean = |name: &str| {
        name.split('.').filter(|segment| !["module", "_orig_mod"].contains(segment)).collect::<Vec<_>>().join(".")
    };
    file.tensors().iter().map(|tensor| (clean(&tensor.name), tensor)).collect()
}

/// What to take from a file.
#[derive(Clone, Copy)]
pub(super) struct Choice<'a> {
    /// Whether the moving average, if it has one.
    pub(super) average: bool,
    /// The ends of the names of tensors that its format leaves out. They keep their initial values.
    pub(super) absent: &'a [&'static str],
}

/// Where in a file one part of a model is.
pub(super) struct Source<'a> {
    file: &'a WeightFile,
    tensors: BTreeMap<String, &'a TensorInfo>,
    /// The side of the encoder's patches.
    patch: usize,
    /// The ends of the names of tensors that are not looked for.
    absent: Vec<&'static str>,
    naming: Naming,
    prefix: String,
    /// Another prefix that holds the part as fully.
    rival: Option<String>,
}

impl<'a> Source<'a> {
    pub(super) fn encoder<'s>(
        file: &'a WeightFile,
        config: &EncoderConfig,
        specs: impl IntoIterator<Item = &'s Spec>,
        choice: Choice,
    ) -> Result<Self> {
        let choice = Choice { absent: &[choice.absent, &config.absent_tensors()].concat(), ..choice };
        Self::find(file, Part::Encoder, config.family.spec().namings, config.patch, specs, choice)
    }

    pub(super) fn decoder(
        file: &'a WeightFile,
        architecture: &Architecture,
        specs: &[Spec],
        choice: Choice,
    ) -> Result<Self> {
        let namings = Naming::of_decoders(&architecture.task);
        Self::find(file, Part::Decoder, &namings, architecture.encoder.patch, specs, choice)
    }

    /// Picks the layout and prefix under which most of `specs` are found, and requires that all of them are.
    fn find<'s>(
        file: &'a WeightFile,
        part: Part,
        namings: &[Naming],
        patch: usize,
        specs: impl IntoIterator<Item = &'s Spec>,
        choice: Choice,
    ) -> Result<Self> {
        let specs: Vec<&Spec> =
            specs.into_iter().filter(|spec| Part::of(spec) == part && !latents::NAMES.contains(&&*spec.name)).collect();
        let mut source = Self {
            file,
            tensors: unwrapped(file),
            patch,
            absent: choice.absent.to_vec(),
            naming: Naming::OURS,
            prefix: String::new(),
            rival: None,
        };
        let mut best: Option<((usize, bool), Naming, String)> = None;
        for &naming in namings.iter().chain([&Naming::OURS]) {
            source.naming = naming;
            for prefix in source.prefixes(part, &specs) {
                source.prefix = prefix;
                let found = specs
                    .iter()
                    .filter(|spec| source.wanted(spec).iter().all(|(name, _)| source.lookup(name).is_some()))
                    .count();
                let score = (found, source.is_average() == choice.average);
                if best.as_ref().is_none_or(|(best, ..)| score > *best) {
                    best = Some((score, naming, source.prefix.clone()));
                    source.rival = None;
                } else if best.as_ref().is_some_and(|(best, _, prefix)| score == *best && *prefix != source.prefix) {
                    source.rival = Some(source.prefix.clone());
                }
            }
        }
        let Some((_, naming, prefix)) = best else { return Err(absent(file, part)) };
        (source.naming, source.prefix) = (naming, prefix);
        source.check(part, &specs, namings).map_err(|problem| Error::reading(file.path(), problem))?;
        Ok(source)
    }

    /// Whatever stands before the name of the part's first or last parameter.
    fn prefixes(&self, part: Part, specs: &[&Spec]) -> BTreeSet<String> {
        let anchors = [specs.first(), specs.last()]
            .into_iter()
            .flatten()
            .flat_map(|spec| self.naming.tensors(&spec.name, &spec.shape, self.patch));
        let before = |(anchor, _): (String, _)| {
            self.tensors.keys().filter_map(move |name| name.strip_suffix(&anchor).map(str::to_owned))
        };
        let fits = |prefix: &String| match self.naming.is_ours() {
            true => ["model", "ema"].iter().any(|group| *prefix == format!("{group}.{}.", part.name())),
            false => prefix.is_empty() || prefix.ends_with('.'),
        };
        anchors.flat_map(before).filter(fits).collect()
    }

    /// The names and shapes of the tensors that make `spec` under `naming`.
    fn parts(&self, naming: &Naming, spec: &Spec) -> Vec<(String, Vec<usize>)> {
        let tensors = naming.tensors(&spec.name, &spec.shape, self.patch);
        tensors.into_iter().map(|(name, shape)| (format!("{}{name}", self.prefix), shape)).collect()
    }

    fn is_absent(&self, name: &str) -> bool {
        self.absent.iter().any(|end| name.ends_with(end))
    }

    fn wanted(&self, spec: &Spec) -> Vec<(String, Vec<usize>)> {
        self.parts(&self.naming, spec).into_iter().filter(|(name, _)| !self.is_absent(name)).collect()
    }

    /// Our checkpoints keep an average of the trained parameters only.
    fn lookup(&self, name: &str) -> Option<&'a TensorInfo> {
        let frozen =
            || self.tensors.get(&format!("model.{}", name.strip_prefix("ema.").filter(|_| self.naming.is_ours())?));
        self.tensors.get(name).or_else(frozen).copied()
    }

    fn check(&self, part: Part, specs: &[&Spec], namings: &[Naming]) -> Result<(), String> {
        let wanted: BTreeMap<String, Vec<usize>> = specs.iter().flat_map(|spec| self.wanted(spec)).collect();
        let mut problems: Vec<String> = wanted
            .iter()
            .filter_map(|(name, shape)| match self.lookup(name) {
                None => Some(format!("{name} is missing")),
                Some(tensor) if tensor.shape != *shape => {
                    Some(format!("{name} has shape {:?}, not {shape:?}", tensor.shape))
                }
                Some(tensor) if !tensor.dtype.loads_as().is_some_and(|dtype| dtype.is_float()) => {
                    Some(format!("{name} holds {}, not floats", tensor.dtype))
                }
                Some(_) => None,
            })
            .collect();
        // Heads and optimiser state may lie beside a model, but nothing may lie inside it.
        let foreign = if part == Part::Encoder { &FOREIGN[..] } else { &[] };
        let inside: Vec<String> =
            foreign.iter().chain([&self.naming.blocks]).map(|name| format!("{}{name}", self.prefix)).collect();
        // A file may hold a tensor under the names of two releases, so that either loads it.
        let every_name = namings
            .iter()
            .chain([&self.naming])
            .flat_map(|naming| specs.iter().flat_map(|spec| self.parts(naming, spec)));
        let known: BTreeSet<String> = every_name.map(|(name, _)| name).filter(|name| !self.is_absent(name)).collect();
        let extra = self.tensors.iter().filter(|(name, tensor)| {
            inside.iter().any(|inside| name.starts_with(inside)) && !known.contains(*name) && !tensor.shape.contains(&0)
        });
        problems.extend(extra.map(|(name, _)| format!("{name} is not part of it")));
        match problems.len() {
            0 => Ok(()),
            count @ ..=3 => {
                Err(format!("the {} does not match its config: {}", part.name(), problems[..count].join("; ")))
            }
            count => Err(format!(
                "the {} does not match its config: {}; and {} more",
                part.name(),
                problems[..3].join("; "),
                count - 3
            )),
        }
    }

    pub(super) fn file(&self) -> &WeightFile {
        self.file
    }

    fn is_average(&self) -> bool {
        self.prefix.split(['.', '_']).any(|word| word == "ema")
    }

    /// `None` for a bare state dict, which does not say.
    pub(super) fn weight_set(&self) -> Option<WeightSet> {
        let group = self.prefix.split('.').next().unwrap_or_default();
        let is_in_a_checkpoint = group.contains("model") || group.contains("state_dict");
        let is_beside_an_average = self.tensors.keys().any(|name| name.split(['.', '_']).any(|word| word == "ema"));
        if self.is_average() {
            Some(WeightSet::Ema)
        } else if is_in_a_checkpoint || is_beside_an_average {
            Some(WeightSet::Trained)
        } else {
            None
        }
    }

    /// Says which was taken, if the file has two copies that fit, such as a student and a teacher.
    pub(super) fn announce(&self, runtime: &Runtime) {
        if let Some(rival) = &self.rival {
            let (path, taken) = (self.file.path().display(), &self.prefix);
            runtime
                .notify(format!("{path} holds the same network under {taken:?} and {rival:?}, and the first is used"));
        }
    }

    pub(super) fn is_original_release(&self) -> bool {
        self.naming.is_original()
    }

    pub(super) fn load(&self, spec: &Spec) -> Result<Tensor> {
        let load = |(name, shape): (String, Vec<usize>)| {
            if self.is_absent(&name) {
                // A bias that is left out of a stack starts as the others do.
                return Ok(Tensor::new(&spec.initial_values(0)[..shape.iter().product()], &Device::Cpu)?);
            }
            let name = self.lookup(&name).map_or(name, |tensor| tensor.name.clone());
            Ok(self.file.load(&name, &Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?)
        };
        Ok(Tensor::cat(&self.parts(&self.naming, spec).into_iter().map(load).collect::<Result<Vec<_>>>()?, 0)?)
    }
}

pub(super) fn absent(file: &WeightFile, part: Part) -> Error {
    let has_encoder = file.tensors().iter().any(|tensor| tensor.name.contains("patch_embed"));
    let example = file
        .tensors()
        .first()
        .map_or("it has no tensors".into(), |tensor| format!("its first tensor is {}", tensor.name));
    if part == Part::Decoder && has_encoder {
        return Error::reading(file.path(), EncoderOnly).with_source(EncoderOnly);
    }
    Error::reading(file.path(), format!("it holds no {} in a layout that Sconce knows ({example})", part.name()))
}

/// Why a model cannot reconstruct.
#[derive(Debug)]
pub struct EncoderOnly;

impl std::fmt::Display for EncoderOnly {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            "it is encoder-only, with no decoder. To train one on it, name it as `model.encoder.from` in a config",
        )
    }
}

impl std::error::Error for EncoderOnly {}
