//! The stage-1 training YAML of RAE or RAEv2 as a [`Config`]. A key that is left out has RAE's default, not ours.

use std::path::Path;

use sconce_formats::text::read_text;
use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Config, DiscriminatorLoss, OptimizerConfig, Schedule, Span};

/// Where RAE and RAEv2 keep LPIPS's heads once they have fetched them.
const LPIPS_HEADS: [&str; 2] = ["src/disc/.caches/vgg.pth", "src/stage1/disc/.caches/vgg.pth"];
/// The blocks of each of RAE's DINO recipes. It drops depths past them.
const DINO_BLOCKS: usize = 12;

/// A YAML document that loses each key as it is read, so that what is left is what was ignored.
struct Document {
    rest: Value,
    /// What was read and then lost to another setting.
    overruled: Vec<String>,
}

impl Document {
    fn take_value(&mut self, key: &str) -> Option<Value> {
        let (tables, last) = key.rsplit_once('.').unwrap_or(("", key));
        let table = tables
            .split('.')
            .filter(|name| !name.is_empty())
            .try_fold(&mut self.rest, |table, name| table.get_mut(name));
        table?.as_object_mut()?.shift_remove(last)
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.take_value(key).filter(|value| !value.is_null()) else { return Ok(None) };
        // RAE passes numbers through `float` and `int`, which take `"1e-4"` and `1.0` too.
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        let whole = number.filter(|number| number.fract() == 0.0).map(|number| Value::from(number as i64));
        let mut other_forms = [whole, number.map(Value::from)].into_iter().flatten();
        T::deserialize(&value)
            .or_else(|cause| other_forms.find_map(|form| T::deserialize(form).ok()).ok_or(cause))
            .map(Some)
            .map_err(|cause| Error::input(format!("`{key}`: {cause}")))
    }

    fn or<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.take(key)?.unwrap_or(default))
    }

    /// The first of `keys` that is there. The others then count as ignored.
    fn first<T: DeserializeOwned>(&mut self, table: &str, keys: &[&str]) -> Result<Option<T>> {
        keys.iter().find_map(|key| self.take(&format!("{table}.{key}")).transpose()).transpose()
    }

    /// What the name at `key` stands for. The first of `choices` is the default.
    fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let name = self.or(key, choices[0].0.to_owned())?.to_lowercase();
        choices.iter().find(|(known, _)| *known == name).map(|(_, choice)| *choice).ok_or_else(|| {
            let known = choices.iter().map(|(known, _)| *known).collect::<Vec<_>>().join(" or ");
            Error::input(format!("`{key}` is {name}, and must be {known}"))
        })
    }

    fn has(&self, key: &str) -> bool {
        let value = key.split('.').fold(&self.rest, |table, name| &table[name]);
        value.as_object().is_some_and(|table| !table.is_empty())
    }

    /// The optimiser and the scheduler in `table`.
    fn optimizer(&mut self, table: &str) -> Result<OptimizerConfig> {
        self.choice(&format!("{table}.optimizer.type"), &[("adamw", ())])?;
        let base = self.take(&format!("{table}.base_lr"))?;
        let stated = self.take(&format!("{table}.optimizer.lr"))?;
        let lr = stated.or(base).unwrap_or(2e-4);
        let betas = match self.first::<Value>(table, &["optimizer.betas", "optimizer.beta"])? {
            None => [0.9, 0.95],
            Some(value) => value
                .as_f64()
                .map(|both| [both; 2])
                .or(serde_json::from_value(value).ok())
                .ok_or_else(|| Error::input(format!("`{table}.optimizer.betas` must be two numbers")))?,
        };
        let mut config = OptimizerConfig::default();
        config.lr = lr;
        config.final_lr = lr;
        config.warmup = Span::Steps(0);
        config.betas = betas;
        config.epsilon = self.or(&format!("{table}.optimizer.eps"), 1e-8)?;
        config.weight_decay = self.first(table, &["optimizer.weight_decay", "optimizer.wd"])?.unwrap_or(0.0);
        config.decay_all = true;
        if !self.has(&format!("{table}.scheduler")) {
            self.note_overruled_rates(table, [base, stated], lr);
            return Ok(config);
        }
        let mut span = |steps: &str, epochs: &[&str]| match self.first(table, &[steps])? {
            Some(steps) => Ok(Some(Span::Steps(steps))),
            None => self.first(table, epochs).map(|epochs| epochs.map(Span::Epochs)),
        };
        let warmup = span("scheduler.warmup_steps", &["scheduler.warmup_epochs", "decay_start_epoch"])?;
        let decay_end = span("scheduler.decay_end_steps", &["scheduler.decay_end_epoch", "decay_end_epoch"])?;
        let schedules = [("linear", Schedule::Linear), ("cosine", Schedule::Cosine)];
        let peak = self.or(&format!("{table}.scheduler.base_lr"), base.unwrap_or(lr))?;
        let final_lr = self.first(table, &["scheduler.final_lr", "final_lr"])?;
        if final_lr.is_some() {
            self.note_overruled_rates(table, [base, stated], peak);
        }
        config.lr = peak;
        config.final_lr = final_lr.unwrap_or(lr);
        config.schedule = self.choice(&format!("{table}.scheduler.type"), &schedules)?;
        config.warmup = warmup.unwrap_or(Span::Steps(0));
        config.warmup_from_zero = self.or(&format!("{table}.scheduler.warmup_from_zero"), false)?;
        config.decay_end = decay_end.or(Some(Span::Steps(0)));
        Ok(config)
    }

    fn note_overruled_rates(&mut self, table: &str, rates: [Option<f64>; 2], used: f64) {
        for (key, rate) in ["base_lr", "optimizer.lr"].into_iter().zip(rates) {
            if rate.is_some_and(|rate| rate != used) {
                self.overruled.push(format!("{table}.{key}"));
            }
        }
    }

    fn read_training(&mut self, config: &mut Config, ranks: usize) -> Result<()> {
        if !self.has("training") && !self.has("gan") {
            return Err(Error::input(
                "it has no `training` or `gan` section. To train its model, name it as `model.from`",
            ));
        }
        let Config { train, data, optimizer, .. } = config;
        train.epochs = self.or("training.epochs", 200.0)?;
        train.batch = match self.take("training.global_batch_size")? {
            Some(batch) => batch,
            None => self.or("training.batch_size", 16usize)?.saturating_mul(ranks),
        };
        train.seed = self.or("training.global_seed", 0)?;
        train.checkpoint_every = Span::Epochs(self.or("training.checkpoint_interval", 4.0)?);
        // A validation is what draws a sheet of pictures here.
        train.validate_every = Span::Steps(match self.has("eval") {
            true => self.or("eval.eval_interval", 5000)?,
            false => self.or("training.sample_every", 1250)?,
        });
        (data.val, data.workers) = (self.take("eval.data_path")?, self.or("training.num_workers", 4)?);
        *optimizer = self.optimizer("training")?;
        optimizer.ema = self.or("training.ema_decay", 0.9999)?;
        let turned_off = self.rest["training"].get("clip_grad").is_some_and(Value::is_null);
        optimizer.clip = self.or::<f64>("training.clip_grad", if turned_off { 0.0 } else { 1.0 })?.max(0.0);
        Ok(())
    }

    fn read_gan(&mut self, Config { lpips, gan, discriminator, .. }: &mut Config) -> Result<()> {
        lpips.weight = self.or("gan.loss.perceptual_weight", 0.0)?;
        lpips.start = Span::Epochs(self.or("gan.loss.lpips_start", 0.0)?);
        gan.weight = self.or("gan.loss.disc_weight", 0.0)?;
        gan.start = Span::Epochs(self.or("gan.loss.disc_start", 0.0)?);
        gan.max_adaptive_weight = self.or("gan.loss.max_d_weight", 1e4)?;
        self.choice("gan.loss.gen_loss", &[("vanilla", ())])?;

        let losses = [("hinge", DiscriminatorLoss::Hinge), ("vanilla", DiscriminatorLoss::Softplus)];
        discriminator.loss = self.choice("gan.loss.disc_loss", &losses)?;
        discriminator.start = self.take("gan.loss.disc_upd_start")?.map(Span::Epochs);
        discriminator.updates = self.or("gan.loss.disc_updates", 1)?;
        // RAEv2 has the same keys, one level up.
        let table = if self.has("gan.disc") { "gan.disc" } else { "gan" };
        let key = |name: &str| format!("{table}.{name}");
        discriminator.backbone = self.or(&key("arch.dino_ckpt_path"), discriminator.backbone.clone())?;
        discriminator.depths = self.or(&key("arch.key_depths"), vec![2, 5, 8, 11])?;
        for depth in discriminator.depths.extract_if(.., |depth| *depth >= DINO_BLOCKS) {
            self.overruled.push(format!("{depth} in {table}.arch.key_depths"));
        }
        discriminator.kernel = self.or(&key("arch.ks"), 3)?;
        discriminator.groups = self.choice(&key("arch.norm_type"), &[("bn", None), ("gn", Some(32))])?;
        discriminator.epsilon = self.or(&key("arch.norm_eps"), 1e-6)?;
        discriminator.spectral_norm = self.or(&key("arch.using_spec_norm"), true)?;
        discriminator.augment = self.or(&key("augment.prob"), 1.0)?;
        discriminator.cutout = self.or(&key("augment.cutout"), 0.0)?;
        discriminator.optimizer = self.optimizer(table)?;
        Ok(())
    }
}

fn leaves(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Object(table) => {
            table.iter().flat_map(|(key, value)| leaves(value, &super::parse::join(path, key))).collect()
        }
        Value::Null => Vec::new(),
        _ => vec![path.into()],
    }
}

impl Config {
    /// Reads one of RAE's stage-1 training configs, for a job of `ranks` processes, which RAE multiplies its
    /// `batch_size` by. It also returns the keys that have no effect here.
    pub fn from_rae_yaml(path: impl AsRef<Path>, ranks: usize) -> Result<(Self, Vec<String>)> {
        let path = path.as_ref();
        let rest = serde_saphyr::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))?;
        let mut document = Document { rest, overruled: Vec::new() };
        let mut config = Self::default();
        document
            .read_training(&mut config, ranks)
            .and_then(|()| document.read_gan(&mut config))
            .and_then(|()| config.validate())
            .map_err(|error| error.within(path.display()))?;
        let is_there = |heads: &&str| path.with_file_name("").join(heads).exists() || Path::new(heads).exists();
        config.lpips.heads = LPIPS_HEADS.into_iter().find(is_there).map(String::from);
        config.resolve_paths(&path.with_file_name(""));
        // The model's reader takes this section, and refuses what it does not know there.
        document.take_value("stage_1");
        let model = std::path::absolute(path).map_err(|cause| Error::reading(path, cause))?;
        config.model.from = Some(model.to_string_lossy().into_owned());
        Ok((config, [leaves(&document.rest, ""), document.overruled].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<(Config, Vec<String>)> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("rae.yaml"), text).unwrap();
        Config::from_rae_yaml(folder.path().join("rae.yaml"), 4)
    }

    #[test]
    fn missing_keys_have_raes_defaults_and_unused_ones_are_named() {
        let (config, ignored) = read("training: {log_interval: 5, optimizer: {lr: '1e-3'}}\nstage_2: {a: 1}").unwrap();
        assert_eq!(ignored, ["training.log_interval", "stage_2.a"]);
        assert_eq!((config.train.batch, config.train.epochs, config.discriminator.kernel), (64, 200.0, 3));
        let OptimizerConfig { lr, final_lr, warmup, clip, ema, .. } = config.optimizer;
        assert_eq!((lr, final_lr, warmup, clip, ema), (1e-3, 1e-3, Span::Steps(0), 1.0, 0.9999));
        assert_eq!(read("training: {clip_grad: null}").unwrap().0.optimizer.clip, 0.0);
    }

    #[test]
    fn a_key_that_another_overrides_counts_as_ignored() {
        let text =
            "training:\n  global_batch_size: 8.0\n  batch_size: 2\n  scheduler: {warmup_steps: 3, warmup_epochs: 1}";
        let (config, ignored) = read(text).unwrap();
        assert_eq!((config.train.batch, config.optimizer.warmup), (8, Span::Steps(3)));
        assert_eq!(ignored, ["training.batch_size", "training.scheduler.warmup_epochs"]);

        let text = "training: {optimizer: {lr: 0.1}, scheduler: {base_lr: 0.2, final_lr: 0.01}}\n\
                    gan: {disc: {arch: {key_depths: [2, 14]}}}";
        let (config, ignored) = read(text).unwrap();
        assert_eq!((config.optimizer.lr, config.discriminator.depths), (0.2, vec![2]));
        assert_eq!(ignored, ["training.optimizer.lr", "14 in gan.disc.arch.key_depths"]);
    }

    #[test]
    fn a_bad_value_names_its_key() {
        for (text, cause) in [
            ("training: {epochs: many}", "training.epochs"),
            ("training: {optimizer: {type: lion}}", "training.optimizer.type"),
            ("gan: {disc: {arch: {norm_type: ln}}}", "bn or gn"),
            ("stage_1: {}", "model.from"),
            ("[1, 2]", "model.from"),
        ] {
            assert!(read(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
