//! transformers' `preprocessor_config.json`, both ways.

use sconce_runtime::Result;
use serde_json::{Value, json};

use super::settings::Settings;
use crate::source::ModelSource;
use crate::vision::architecture::IMAGENET;
use crate::vision::framing::{Framing, Size};
use crate::vision::{Architecture, EncoderConfig, Family, Resolution, Task};

pub(super) const BICUBIC: u32 = 3;
const BILINEAR: u32 = 2;

/// What one of transformers' image processors takes for a key that is left out.
pub(in crate::vision) struct Class {
    name: &'static str,
    /// The mean and the deviation.
    statistics: [[f32; 3]; 2],
    resample: u32,
    size: Size,
    lone_size_is_square: bool,
    centre_crop: bool,
}

pub(in crate::vision) const VIT: Class = Class {
    name: "ViT",
    statistics: [[0.5; 3]; 2],
    resample: BILINEAR,
    size: Size::Exact { height: 224, width: 224 },
    lone_size_is_square: true,
    centre_crop: false,
};
const DEIT: Class =
    Class { name: "DeiT", resample: BICUBIC, size: Size::Exact { height: 256, width: 256 }, centre_crop: true, ..VIT };
pub(in crate::vision) const SIGLIP: Class =
    Class { name: "Siglip", resample: BICUBIC, lone_size_is_square: false, ..VIT };
pub(in crate::vision) const DINOV3: Class = Class { name: "DINOv3ViT", statistics: IMAGENET, ..VIT };
pub(in crate::vision) const CLIP_STATISTICS: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];
pub(in crate::vision) const BIT: Class = Class {
    name: "Bit",
    statistics: CLIP_STATISTICS,
    size: Size::KeepingShape { shortest_edge: 224 },
    centre_crop: true,
    ..SIGLIP
};
const CLASSES: [&Class; 6] = [&VIT, &DEIT, &SIGLIP, &BIT, &Class { name: "CLIP", ..BIT }, &DINOV3];
/// That of every class that crops.
const CROP: usize = 224;
/// Sconce's own key, for a model of images that have more than 8 bits.
const WINDOW: &str = "value_window";

/// The keys that are read here, then those that change no pixel of an RGB picture.
const KEYS: [&[&str]; 4] = [
    &["image_processor_type", "feature_extractor_type", "do_resize", "size", "default_to_square", "resample"],
    &["do_center_crop", "crop_size", "do_pad", "pad_size", "use_square_size"],
    &["do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", WINDOW],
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
        let (normalises, white) = (self.settings.get("do_normalize", true)?, self.white()?);
        for (index, values) in encoder.statistics_mut().into_iter().enumerate() {
            let (key, neutral) = [("image_mean", 0.0), ("image_std", 1.0)][index];
            let stated =
                if normalises { self.settings.channels(key, values.len())? } else { Some(vec![neutral; values.len()]) };
            let stated = match stated {
                Some(stated) => stated,
                None if values.len() == 3 => self.class()?.statistics[index].to_vec(),
                None => return Err(self.settings.refuse(key, "its default is for three channels")),
            };
            values.iter_mut().zip(stated).for_each(|(value, stated)| *value = stated / white);
        }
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

    /// Gives a ViT-MAE this size, resize, crop and window. An RAE frames pictures by its own recipe.
    pub(super) fn set_framing(&self, architecture: &mut Architecture, notes: &mut Vec<String>) -> Result<()> {
        let (size, stated) = self.framing(architecture.size())?;
        if size != architecture.size() {
            architecture
                .set_size(size)
                .map_err(|error| error.within(format!("{}: `size` or `crop_size`", self.settings.place)))?;
        }
        architecture.window = self.settings.optional(WINDOW)?;
        if let Task::Mae { resample, framing, .. } = &mut architecture.task {
            *resample = self.settings.get("resample", self.class()?.resample)?;
            *framing = stated;
        }
        for key in self.settings.keys() {
            if !key.starts_with('_') && !KEYS.iter().any(|keys| keys.contains(&key)) {
                notes.push(format!("{}: `{}` has no effect", self.settings.place, key.escape_debug()));
            }
        }
        Ok(())
    }

    /// The size of the result, for a model whose own is `native`, and the way to it unless that is a squash.
    fn framing(&self, native: Resolution) -> Result<(Resolution, Option<Framing>)> {
        let settings = &self.settings;
        let class = self.class()?;
        settings.only("use_square_size", json!(false))?;
        let centre_crop = settings.get("do_center_crop", class.centre_crop)?;
        let mut resize = None;
        if settings.get("do_resize", true)? {
            let stated = settings.size("size", settings.get("default_to_square", class.lone_size_is_square)?)?;
            resize = Some(stated.unwrap_or(if centre_crop { class.size } else { native.into() }));
        }
        let size = match resize {
            _ if centre_crop => settings.resolution("crop_size", Resolution::square(CROP))?,
            Some(Size::Exact { height, width }) => Resolution { height, width },
            Some(Size::KeepingShape { shortest_edge }) => Resolution::square(shortest_edge),
            None => native,
        };
        if settings.get("do_pad", false)? && settings.resolution("pad_size", size)? != size {
            return Err(settings.refuse("pad_size", format!("padding images of {size} is not implemented")));
        }
        let framing = Framing { resize, centre_crop };
        framing.check().map_err(|error| error.within(&settings.place))?;
        Ok((size, (resize != Some(size.into())).then_some(framing)))
    }
}

/// Through text, so that 0.485 is not written as 0.48500001430511475.
pub(super) fn statistics(encoder: &EncoderConfig) -> [Vec<f64>; 2] {
    let shortest = |value: &f32| value.to_string().parse().unwrap_or(f64::from(*value));
    encoder.statistics().map(|values| values.iter().map(shortest).collect())
}

pub(super) fn config(architecture: &Architecture, resample: u32, framing: Option<Framing>) -> Value {
    let [mean, std] = statistics(&architecture.encoder);
    let input = Size::from(Resolution::from(architecture.grid().map(|count| count * architecture.encoder.patch)));
    let framing = framing.unwrap_or(Framing { resize: Some(input), centre_crop: false });
    let mut config = json!({
        "image_processor_type": "ViTImageProcessor", "do_resize": framing.resize.is_some(),
        "size": framing.resize.unwrap_or(input), "resample": resample,
        "do_normalize": true, "image_mean": mean, "image_std": std,
    });
    if framing.centre_crop {
        config["do_center_crop"] = json!(true);
        config["crop_size"] = json!(input);
    }
    if let Some(window) = architecture.window {
        config[WINDOW] = json!(window);
    }
    config
}
