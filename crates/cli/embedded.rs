//! The configs and photos that are built into the command.

use std::borrow::Cow;

use sconce::train::data::Dataset;

macro_rules! embed {
    ($include:ident, $folder:literal, $extension:literal, [$($name:literal),*]) => {
        &[$(($name, $include!(concat!("../../", $folder, "/", $name, $extension)))),*]
    };
}

pub const CONFIGS: &[(&str, &str)] =
    embed!(include_str, "configs", ".toml", ["quickstart", "mae-pretrain", "mae-finetune", "rae", "rae-l1"]);

const PHOTOS: &[(&str, &[u8])] = embed!(
    include_bytes,
    "assets/photos",
    ".jpg",
    ["astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket"]
);

pub fn photos() -> Dataset {
    Dataset::from_encoded(PHOTOS.iter().map(|(name, bytes)| (format!("{name}.jpg"), Cow::Borrowed(*bytes))).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn everything_embedded_opens() {
        for (name, text) in super::CONFIGS {
            assert!(sconce::train::config::Config::from_toml(text).is_ok(), "{name}");
        }
        assert!((0..super::photos().len()).all(|index| super::photos().load(index).is_ok()));
    }
}
