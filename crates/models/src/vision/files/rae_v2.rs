//! RAEv2's names for its encoders, such as `dinov3mls-vit-l16[layers=11.17.23]`.

use sconce_runtime::{Error, Result};

use crate::vision::architecture::IMAGENET;
use crate::vision::{Architecture, Family, Task};

/// RAEv2 replaces the encoder's last norm by a new one, which has PyTorch's default.
const FRESH_NORM_EPSILON: f64 = 1e-5;

/// A size's name, its Hub id, and the blocks that are averaged if the name lists none.
type Size = (&'static str, &'static str, [usize; 4]);

const OF_12: [usize; 4] = [2, 5, 8, 11];
const OF_24: [usize; 4] = [5, 11, 17, 23];

const DINOV2: &[Size] = &[
    ("s", "facebook/dinov2-with-registers-small", OF_12),
    ("b", "facebook/dinov2-with-registers-base", OF_12),
    ("l", "facebook/dinov2-with-registers-large", OF_24),
    ("g", "facebook/dinov2-with-registers-giant", [10, 20, 30, 39]),
];
const DINOV3: &[Size] = &[
    ("s16", "facebook/dinov3-vits16-pretrain-lvd1689m", OF_12),
    ("s16plus", "facebook/dinov3-vits16plus-pretrain-lvd1689m", OF_12),
    ("b16", "facebook/dinov3-vitb16-pretrain-lvd1689m", OF_12),
    ("l16", "facebook/dinov3-vitl16-pretrain-lvd1689m", OF_24),
    ("h16plus", "facebook/dinov3-vith16plus-pretrain-lvd1689m", [8, 16, 24, 31]),
    ("7b16", "facebook/dinov3-vit7b16-pretrain-lvd1689m", OF_12),
];

/// What an `encoder_name` stands for.
pub(super) struct NamedEncoder {
    pub(super) hub_id: String,
    family: Family,
    layers_used: Vec<usize>,
    add_spatial_mean: bool,
    affine: bool,
}

impl NamedEncoder {
    pub(super) fn parse(name: &str) -> Result<Self> {
        let refuse = |problem: &str| Error::input(format!("`encoder_name` is {name}, and {problem}"));
        let (stem, flags) = name.strip_suffix(']').and_then(|rest| rest.split_once('[')).unwrap_or((name, ""));
        let (kind, size) = stem.split_once("-vit-").unwrap_or((stem, ""));
        let is_averaged = kind.ends_with("mls");
        let (family, sizes, adds_mean) = match kind.trim_end_matches("mls") {
            "dinov2" => (Family::Dinov2WithRegisters, DINOV2, false),
            "dinov3" => (Family::Dinov3, DINOV3, true),
            _ => return Err(refuse("only dinov2, dinov2mls, dinov3 and dinov3mls are implemented")),
        };
        let Some((_, hub_id, usual_layers)) = sizes.iter().find(|(known, ..)| *known == size) else {
            let known: Vec<&str> = sizes.iter().map(|(known, ..)| *known).collect();
            return Err(refuse(&format!("after `-vit-` must come one of {}", known.join(", "))));
        };
        let mut layers_used = if is_averaged { usual_layers.to_vec() } else { Vec::new() };
        let mut affine = false;
        for flag in flags.split(',').map(str::trim).filter(|flag| !flag.is_empty()) {
            match flag.strip_prefix("layers=") {
                Some(list) if is_averaged => {
                    let blocks = list.split('.').map(str::parse).collect::<Result<_, _>>();
                    layers_used = blocks.map_err(|_| refuse("its layers must be numbers with dots between them"))?;
                }
                None if flag == "norm" => affine = true,
                _ => return Err(refuse(&format!("its flag `{flag}` is not implemented for {kind}"))),
            }
        }
        Ok(Self { hub_id: (*hub_id).into(), family, layers_used, add_spatial_mean: is_averaged && adds_mean, affine })
    }

    /// Makes `architecture` read its encoder as RAEv2 does at this `resolution`.
    pub(super) fn apply(self, architecture: &mut Architecture, resolution: usize) -> Result<()> {
        let encoder = &mut architecture.encoder;
        if encoder.family != self.family {
            return Err(Error::input(format!("`encoder_name` is for {:?}, not {:?}", self.family, encoder.family)));
        }
        if !resolution.is_multiple_of(16) {
            return Err(Error::input(format!("`resolution` is {resolution}, and must be a multiple of 16")));
        }
        [encoder.mean, encoder.std] = IMAGENET;
        if let Task::Rae { encoder_input, encoder_affine, readout, .. } = &mut architecture.task {
            *encoder_input = (resolution / 16).saturating_mul(encoder.patch);
            *encoder_affine |= self.affine;
            if readout.is_default() {
                readout.layers_used = self.layers_used;
                readout.add_spatial_mean = self.add_spatial_mean;
                readout.epsilon =
                    Some(FRESH_NORM_EPSILON).filter(|fresh| !*encoder_affine && *fresh != encoder.stack.epsilon);
            }
        }
        Ok(())
    }
}
