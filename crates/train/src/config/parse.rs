//! From TOML text and `KEY=VALUE` overrides to a [`Config`].

use std::path::{Path, PathBuf};

use sconce_formats::text::{expand_home, read_text};
use sconce_models::spelling::suggest;
use sconce_models::vision::Resolution;
use sconce_runtime::{Error, Precision, Result};
use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use super::Config;

pub(super) fn precision<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Precision>, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?;
    name.filter(|name| name != "auto").map(|name| name.parse().map_err(serde::de::Error::custom)).transpose()
}

/// The dotted names of every key.
fn known_keys() -> Vec<String> {
    fn collect(value: &serde_json::Value, path: &str, keys: &mut Vec<String>) {
        match value.as_object() {
            Some(table) => table.iter().for_each(|(key, value)| collect(value, &join(path, key), keys)),
            None => keys.push(path.into()),
        }
    }
    // These are not written unless they are set.
    let optional = [
        "model.image_width",
        "model.channels",
        "model.window",
        "model.mean",
        "model.std",
        "model.encoder.layers_used",
        "model.encoder.add_spatial_mean",
        "data.split",
        "data.max_unreadable",
        "train.monitor",
        "fid.validate",
        "fid.inception",
    ];
    let mut keys = Vec::new();
    collect(&serde_json::json!(Config::default()), "", &mut keys);
    for key in optional {
        // Beside the other keys of its table.
        let table = &key[..key.rfind('.').map_or(0, |dot| dot + 1)];
        let place = keys.iter().rposition(|known| known.starts_with(table)).map_or(keys.len(), |last| last + 1);
        keys.insert(place, key.into());
    }
    keys
}

pub(super) fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

/// What people call these keys in other programs.
const SYNONYMS: [(&str, &str); 7] = [
    ("learning_rate", "optimizer.lr"),
    ("max_steps", "train.steps"),
    ("num_workers", "data.workers"),
    ("norm_pix_loss", "model.normalised_targets"),
    ("noise_tau", "model.latent_noise"),
    ("grad_clip", "optimizer.clip"),
    ("gradient_accumulation_steps", "train.micro_batch"),
];

fn unknown_key(path: &str, key: &str, known: &[String]) -> Error {
    let inside = |name: &&String| path.is_empty() || name.starts_with(&format!("{path}."));
    let mut siblings: Vec<&str> = known
        .iter()
        .filter(inside)
        .filter_map(|name| name[path.len()..].trim_start_matches('.').split('.').next())
        .collect();
    siblings.dedup();
    let synonym = SYNONYMS.iter().find(|(theirs, _)| *theirs == key).map(|(_, ours)| *ours);
    let advice =
        match synonym.or_else(|| known.iter().map(String::as_str).find(|name| name.ends_with(&format!(".{key}")))) {
            Some(elsewhere) => format!("Did you mean `{elsewhere}`?"),
            None => suggest(key, &siblings).replacen('`', &format!("`{}", join(path, "")), 1),
        };
    Error::input(format!("unknown key `{}`. {advice}", join(path, key)))
}

fn check_keys(table: &Table, path: &str, known: &[String]) -> Result<()> {
    table.iter().try_for_each(|(key, value)| {
        let name = join(path, key);
        let first_inside = known.iter().find(|known| known.starts_with(&format!("{name}.")));
        match (value, first_inside) {
            (Value::Table(inner), Some(_)) => check_keys(inner, &name, known),
            (_, Some(example)) => Err(Error::input(format!("`{name}` is a table, with keys such as `{example}`"))),
            _ if known.contains(&name) => Ok(()),
            _ => Err(unknown_key(path, key, known)),
        }
    })
}

/// Turns an `image_size` of `"192x256"` or `[192, 256]` into a height and a width.
fn split_image_size(table: &mut Table) -> Result<()> {
    let Some(Value::Table(model)) = table.get_mut("model") else { return Ok(()) };
    let sides = match model.get("image_size") {
        Some(Value::String(text)) => {
            let size: Resolution = text.parse().map_err(|error: Error| error.within("`model.image_size`"))?;
            size.sides().map(|side| Value::Integer(side as i64))
        }
        Some(Value::Array(sides)) if sides.len() == 2 => [sides[0].clone(), sides[1].clone()],
        _ => return Ok(()),
    };
    if model.contains_key("image_width") {
        return Err(Error::input("`model.image_size` has a width, so `model.image_width` must be left out"));
    }
    model.extend(["image_size", "image_width"].map(String::from).into_iter().zip(sides));
    Ok(())
}

fn from_table(mut table: Table) -> Result<Config> {
    split_image_size(&mut table)?;
    check_keys(&table, "", &known_keys())?;
    let config: Config =
        table.try_into().map_err(|cause: toml::de::Error| Error::input(cause.to_string().trim().replace('\n', " ")))?;
    config.validate().map(|()| config)
}

fn syntax_error(text: &str, cause: &toml::de::Error) -> Error {
    let error = Error::input(cause.message().trim());
    let Some(before) = cause.span().and_then(|span| text.get(..span.start)) else { return error };
    let line = before.split('\n').count();
    let column = before.chars().rev().take_while(|letter| *letter != '\n').count() + 1;
    let excerpt: String = text.lines().nth(line - 1).unwrap_or_default().chars().take(120).collect();
    Error::input(format!("TOML parse error at line {line}, column {column}: {error}\n{line} | {excerpt}"))
}

impl Config {
    /// Parses TOML text. Paths are left as they are.
    pub fn from_toml(text: &str) -> Result<Self> {
        from_table(text.parse().map_err(|cause| syntax_error(text, &cause))?)
    }

    /// Reads a TOML file. A relative path in it is tried against the file's folder, then the working folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut config = Self::from_toml(&read_text(path)?).map_err(|error| error.within(path.display()))?;
        config.resolve_paths(&path.with_file_name(""));
        Ok(config)
    }

    /// The config as TOML text.
    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|cause| Error::input(format!("the config cannot be written as TOML: {cause}")))
    }

    /// Applies an override such as `train.steps=100`. Text needs no quotes. Setting `train.epochs` clears `train.steps`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let invalid = || Error::input(format!("`{assignment}` is not KEY=VALUE"));
        let (key, text) =
            assignment.split_once('=').map(|(key, text)| (key.trim(), text.trim())).ok_or_else(invalid)?;
        let with = |value: Value| {
            let mut root = Table::try_from(&*self).map_err(Error::input)?;
            let (tables, last) = key.rsplit_once('.').unwrap_or(("", key));
            let mut table = &mut root;
            for name in tables.split('.').filter(|name| !name.is_empty()) {
                let inner = table.entry(name).or_insert_with(|| Table::new().into()).as_table_mut();
                table = inner.ok_or_else(|| Error::input(format!("unknown key `{key}`: `{name}` is not a table")))?;
            }
            if key == "model.image_size" {
                table.remove("image_width");
            }
            table.insert(last.into(), value);
            from_table(root)
        };
        // A folder may be called `2024`, so what does not fit as a number is tried as text.
        *self = match text.parse::<Value>() {
            Ok(value) => with(value).or_else(|error| with(text.into()).map_err(|_| error)),
            Err(_) => with(text.into()),
        }?;
        if key == "train.epochs" {
            self.train.steps = None;
        }
        self.resolve_paths(Path::new(""));
        Ok(())
    }

    /// Makes the paths that exist absolute, so that a run resumes from any working folder.
    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        let resolve = |path: &Path| -> PathBuf {
            let path = expand_home(path);
            let found = [folder.join(&path), path.clone()].into_iter().find(|path| path.exists());
            found.and_then(|found| std::path::absolute(found).ok()).unwrap_or(path)
        };
        for path in [&mut self.data.train, &mut self.data.val].into_iter().flatten() {
            *path = resolve(path);
        }
        let optional = [
            &mut self.model.from,
            &mut self.model.encoder.from,
            &mut self.model.latent_statistics,
            &mut self.lpips.heads,
            &mut self.fid.inception,
        ];
        for name in optional.into_iter().flatten().chain([&mut self.lpips.vgg, &mut self.discriminator.backbone]) {
            *name = resolve(Path::new(name)).to_string_lossy().into_owned();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        Config::from_toml(text).unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_key_suggests_the_right_one() {
        for (text, suggestion) in [
            ("[train]\nstpes = 3", "`train.steps`"),
            ("[train]\nbatch_size = 3", "`train.batch`"),
            ("[train]\nlr = 0.1", "`optimizer.lr`"),
            ("[train]\nlearning_rate = 0.1", "`optimizer.lr`"),
            ("[optimiser]\nlr = 0.1", "`optimizer`"),
            ("[model.decoder]\nwidht = 8", "`model.decoder.width`"),
            ("[model]\nencoder = 'x'", "`model.encoder.from`"),
        ] {
            assert!(refusal(text).contains(suggestion), "{}", refusal(text));
        }
    }

    #[test]
    fn a_bad_value_names_its_key() {
        for (text, key) in [
            ("train.batch = 0", "train.batch"),
            ("train.steps = 'many'", "train.steps"),
            ("optimizer.lr = nan", "optimizer.lr"),
            ("runtime.dtype = 'f8'", "runtime.dtype"),
        ] {
            assert!(refusal(text).contains(key), "{}", refusal(text));
        }
    }

    #[test]
    fn optional_keys_of_the_data_are_written_only_when_set() {
        let mut config = Config::default();
        let data = serde_json::json!(config.data);
        assert!(data.as_object().unwrap().keys().eq(["train", "val", "holdout", "augment", "workers"]), "{data}");
        config.set("data.split=train2017").unwrap();
        config.set("data.max_unreadable=1").unwrap();
        assert_eq!((config.data.split.as_deref(), config.data.max_unreadable), (Some("train2017"), Some(1.0)));
    }

    #[test]
    fn overrides_take_numbers_lists_and_bare_text_and_survive_a_round_trip() {
        let mut config = Config::from_toml("runtime.dtype = 'auto'").unwrap();
        for assignment in [
            "optimizer.lr=1",
            "optimizer.ema = 9e-1",
            "optimizer.betas=[0.5, 0.6]",
            "model.encoder.from=a/b",
            "data.train=2024",
            "runtime.dtype=f16",
        ] {
            config.set(assignment).unwrap();
        }
        assert_eq!((config.optimizer.lr, config.optimizer.ema, config.optimizer.betas), (1.0, 0.9, [0.5, 0.6]));
        assert_eq!(
            (config.model.encoder.from.as_deref(), config.data.train.as_deref()),
            (Some("a/b"), Some(Path::new("2024")))
        );
        assert_eq!(Config::from_toml(&config.to_toml().unwrap()).unwrap(), config);
        assert!(config.set("train.steps.x=1").is_err() && config.set("steps").is_err());
    }
}
