//! transformers' `preprocessor_config.json`, both ways.

use sconce_runtime::Result;
use serde_json::{Value, json};

use super::settings::Settings;
use crate::source::ModelSource;
use crate::vision::framing::{Framing, Size};
use crate::vision::{Architecture, EncoderConfig, Family, Task};

pub(super) const BICUBIC: u32 = 3;
const BILINEAR: u32 = 2;

/// What one of transformers' image processors takes for a key that is left out.
pub(in crate::vision) struct Class {
    name: &'static str,
    mean: [f32; 3],
    std: [f32; 3],
    resample: u32,
    size: Size,
    lone_size_is_square: bool,
    centre_crop: bool,
}

pub(in crate::vision) const VIT: Class = Class {
    name: "ViT",
    mean: [0.5; 3],
    std: [0.5; 3],
    resample: BILINEAR,
    size: Size::Exact { height: 224, width: 224 },
    lone_size_is_square: true,
    centre_crop: false,
};
const DEIT: Class =
    Class { name: "DeiT", resample: BICUBIC, size: Size::Exact { height: 256, width: 256 }, centre_crop: true, ..VIT };
pub(in crate::vision) const SIGLIP: Class =
    Class { name: "Siglip", resample: BICUBIC, lone_size_is_square: false, ..VIT };
pub(in crate::vision) const BIT: Class = Class {
    name: "Bit",
    mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
    std: [0.268_629_54, 0.261_302_6, 0.275_777_1],
    size: Size::KeepingShape { shortest_edge: 224 },
    centre_crop: true,
    ..SIGLIP
};
const CLASSES: [&Class; 5] = [&VIT, &DEIT, &SIGLIP, &BIT, &Class { name: "CLIP", ..BIT }];
/// That of every class that crops.
const CROP: usize = 224;

/// The keys that are read here, then those that change no pixel of an RGB picture.
const KEYS: [&[&str]; 4] = [
    &["image_processor_type", "feature_extractor_type", "do_resize", "size", "default_to_square", "resample"],
    &["do_center_crop", "crop_size", "do_pad", "pad_size", "use_square_size"],
    &["do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"],
    &["do_convert_rgb", "processor_class", "data_format", "return_tensors", "device", "disable_grouping"],
];

/// A model's image processor.
pub(super) struct Preprocessor {
    settings: Settings,
    family: Family,
}

impl Preprocessor {
    /// `None` if the model has none.
    pub(super) fn open(source: &ModelSource, family: Family) -> Result<Option<Self>> {
        // transformers 5 saves a processor of text and images in one file, and reads that first.
        let nested = source.optional_json("processor_config.json")?.and_then(|all| all.get("image_processor").cloned());
        let (values, file) = match nested {
            Some(values) => (Some(values), "processor_config.json"),
            None => (source.optional_json("preprocessor_config.json")?, "preprocessor_config.json"),
        };
        let Some(values) = values else { return Ok(None) };
        Ok(Some(Self { settings: Settings::new(values, format!("{source}/{file}"))?, family }))
    }

    fn class(&self) -> Result<&'static Class> {
        let key =
            if self.settings.has("image_processor_type") { "image_processor_type" } else { "feature_extractor_type" };
        let Some(name) = self.settings.optional::<String>(key)? else {
            return Ok(self.family.spec().transformers.preprocessor);
        };
        let stem = name.split_once("ImageProcessor").or(name.split_once("FeatureExtractor")).map(|(stem, _)| stem);
        CLASSES.into_iter().find(|class| stem == Some(class.name)).ok_or_else(|| {
            let known = CLASSES.map(|class| class.name).join(", ");
            self.settings.refuse(key, format!("only the image processors of {known} are implemented"))
        })
    }

    /// What the processor makes of a white pixel before it normalises.
    fn white(&self) -> Result<f32> {
        if !self.settings.get("do_rescale", true)? {
            return Ok(255.0);
        }
        let white = (255.0 * self.settings.get::<f64>("rescale_factor", 1.0 / 255.0)?) as f32;
        if white.is_normal() && white > 0.0 {
            return Ok(white);
        }
        Err(self.settings.refuse("rescale_factor", "must be above 0"))
    }

    /// Gives `encoder` the mean and deviation that rescale and normalise as this does, on a scale of 0 to 1.
    pub(super) fn set_statistics(&self, encoder: &mut EncoderConfig) -> Result<()> {
        let mut mean = [0.0; 3];
        let mut std = [1.0; 3];
        if self.settings.get("do_normalize", true)? {
            mean = match self.settings.channels("image_mean")? {
                Some(mean) => mean,
                None => self.class()?.mean,
            };
            std = match self.settings.channels("image_std")? {
                Some(std) => std,
                None => self.class()?.std,
            };
        }
        let white = self.white()?;
        encoder.mean = mean.map(|mean| mean / white);
        encoder.std = std.map(|std| std / white);
        Ok(())
    }

    /// RAE's code takes only the mean and deviation, so with these keys it is unclear what a decoder was trained on.
    pub(super) fn require_as_in_rae(&self) -> Result<()> {
        let key = if !self.settings.get("do_normalize", true)? {
            "do_normalize"
        } else if !self.settings.get("do_rescale", true)? {
            "do_rescale"
        } else if (self.white()? - 1.0).abs() > 1e-4 {
            "rescale_factor"
        } else {
            return Ok(());
        };
        let error = self.settings.refuse(key, "RAE's own code ignores it");
        Err(error.advise("Remove it, and give `image_mean` and `image_std` for pixels of 0 to 1"))
    }

    /// Gives a ViT-MAE this resize and crop. An RAE frames pictures by its own recipe.
    pub(super) fn set_framing(&self, architecture: &mut Architecture, notes: &mut Vec<String>) -> Result<()> {
        let Task::Mae { resample, framing, .. } = &mut architecture.task else { return Ok(()) };
        *resample = self.settings.get("resample", self.class()?.resample)?;
        *framing = self.framing(architecture.encoder.size)?;
        for key in self.settings.keys() {
            if !key.starts_with('_') && !KEYS.iter().any(|keys| keys.contains(&key)) {
                notes.push(format!("{}: `{}` has no effect", self.settings.place, key.escape_debug()));
            }
        }
        Ok(())
    }

    /// `None` if the whole picture is squashed to the model's `side`.
    fn framing(&self, side: usize) -> Result<Option<Framing>> {
        let settings = &self.settings;
        let class = self.class()?;
        let misfit = |key: &str| {
            let problem =
                format!("the model's `image_size` is {side}. Running a ViT-MAE at another size is not implemented");
            settings.refuse(key, problem).advise(format!("Set `{key}` to {side}"))
        };
        settings.only("use_square_size", json!(false))?;
        if settings.get("do_pad", false)? && settings.side("pad_size", side)? != side {
            return Err(misfit("pad_size"));
        }
        let centre_crop = settings.get("do_center_crop", class.centre_crop)?;
        if centre_crop && settings.side("crop_size", CROP)? != side {
            return Err(misfit("crop_size"));
        }
        if !settings.get("do_resize", true)? {
            return Ok(Some(Framing { resize: None, centre_crop }));
        }
        let stated = settings.size("size", settings.get("default_to_square", class.lone_size_is_square)?)?;
        let size = stated.unwrap_or(if centre_crop { class.size } else { Size::square(side) });
        if size == Size::square(side) {
            return Ok(None);
        }
        if !centre_crop && size != (Size::KeepingShape { shortest_edge: side }) {
            return Err(misfit("size"));
        }
        let framing = Framing { resize: Some(size), centre_crop };
        framing.check().map_err(|error| error.within(&settings.place))?;
        Ok(Some(framing))
    }
}

pub(super) fn config(architecture: &Architecture, resample: u32, framing: Option<Framing>) -> Value {
    // Through text, so that 0.485 is not written as 0.48500001430511475.
    let [mean, std] = [architecture.encoder.mean, architecture.encoder.std]
        .map(|values| values.map(|value| value.to_string().parse::<f64>().unwrap_or(value.into())));
    let square = Size::square(architecture.encoder_input());
    let framing = framing.unwrap_or(Framing { resize: Some(square), centre_crop: false });
    let mut config = json!({
        "image_processor_type": "ViTImageProcessor", "do_resize": framing.resize.is_some(),
        "size": framing.resize.unwrap_or(square), "resample": resample,
        "do_normalize": true, "image_mean": mean, "image_std": std,
    });
    if framing.centre_crop {
        config["do_center_crop"] = json!(true);
        config["crop_size"] = json!(square);
    }
    config
}
