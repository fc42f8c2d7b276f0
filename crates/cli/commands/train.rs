use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar};
use sconce::runtime::placement::DeviceRequest;
use sconce::train::config::Config;
use sconce::train::{Progress, Ranks, Run, RunSummary, Validation};
use sconce::{Error, Result};
use sconce_formats::text::{expand_home, is_yaml};

use crate::common::Common;
use crate::console::Console;
use crate::supervisor::quote;
use crate::{embedded, escape, interrupt, journal};

/// The supervisor chooses the folder and tells the job, so that both mean the same one.
pub const RUN_FOLDER: &str = "SCONCE_RUN_FOLDER";
/// How often progress is written when stderr is no terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce train
  sconce train mae-finetune --data photos/ --out runs/tuned
  sconce train my.toml --set train.batch=32 --set optimizer.lr=1e-4
  sconce train --out runs/tuned --resume")]
pub struct Args {
    /// A TOML file, RAE's training YAML, or a built-in config: quickstart (the default), mae-pretrain, mae-finetune, rae
    /// or rae-l1
    config: Option<PathBuf>,
    /// The training images. If they come in splits, the validation split is held out [default: the built-in photos]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The split of the data to train on [default: train]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// The run's folder [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Override a key of the config, such as train.steps=100
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Go on from the run's newest checkpoint. Without CONFIG, with the run's own
    #[arg(long)]
    resume: bool,
}

impl Args {
    pub fn folder(&self) -> PathBuf {
        if let Some(folder) = self.out.clone().or_else(|| std::env::var_os(RUN_FOLDER).map(PathBuf::from)) {
            return expand_home(&folder);
        }
        let name =
            self.config.as_deref().and_then(Path::file_stem).map_or("quickstart".into(), |stem| stem.to_string_lossy());
        let numbered = |number: usize| {
            Path::new("runs").join(if number < 2 { name.to_string() } else { format!("{name}-{number}") })
        };
        let taken = (1..).take_while(|number| numbered(*number).exists()).count();
        numbered(if self.resume { taken } else { taken + 1 })
    }

    /// The config for a job of `ranks` processes, and the keys of an RAE YAML file that have no effect.
    pub fn config(&self, common: &Common, ranks: usize) -> Result<(Config, Vec<String>)> {
        let name = self.config.as_deref().map_or("quickstart".into(), expand_home);
        let built_in = embedded::CONFIGS
            .iter()
            .find(|(known, _)| name == Path::new(known) && (self.config.is_none() || !name.is_file()));
        let saved = if self.resume && self.config.is_none() { Run::saved_config(&self.folder())? } else { None };
        let (mut config, ignored) = match (saved, built_in) {
            (Some(saved), _) => (saved, Vec::new()),
            (None, Some((_, text))) => (Config::from_toml(text)?, Vec::new()),
            (None, None) if is_yaml(&name) => Config::from_rae_yaml(&name, ranks)?,
            (None, None) if name.exists() => (Config::from_file(&name)?, Vec::new()),
            (None, None) => {
                let known = embedded::CONFIGS.iter().map(|(known, _)| *known).collect::<Vec<_>>().join(", ");
                return Err(Error::input(format!(
                    "the config {} does not exist. The built-in ones are {known}",
                    name.display()
                )));
            }
        };
        if let Some(data) = &self.data {
            data.to_str().ok_or_else(|| {
                Error::reading(data, "a run's config can hold only UTF-8 paths: link to it under another name")
            })?;
            config.data.train =
                Some(std::path::absolute(expand_home(data)).map_err(|cause| Error::reading(data, cause))?);
        }
        if self.split.is_some() {
            config.data.split.clone_from(&self.split);
        }
        self.set.iter().try_for_each(|assignment| {
            config.set(assignment).map_err(|error| error.within(format!("--set {assignment}")))
        })?;
        // In the config, so that a resumed run has them too.
        config.train.seed = common.seed.unwrap_or(config.train.seed);
        config.runtime.dtype = common.dtype.map_or(config.runtime.dtype, |dtype| dtype.0);
        config.runtime.rank_timeout =
            common.rank_timeout.map(|time| time.as_secs_f64()).or(config.runtime.rank_timeout);
        let new_pins: Vec<String> =
            common.pin_f32.iter().filter(|pin| !config.runtime.pin_f32.contains(pin)).cloned().collect();
        config.runtime.pin_f32.extend(new_pins);
        Ok((config, ignored))
    }

    /// A sentence for each key that is given both with `--set` and with a flag of its own.
    fn overridden(&self, common: &Common) -> Vec<String> {
        let is_set = |key| self.set.iter().any(|text| text.split('=').next().map(str::trim) == Some(key));
        let mut notes = Vec::new();
        for (key, flag, is_given) in
            [("data.train", "--data", self.data.is_some()), ("data.split", "--split", self.split.is_some())]
        {
            if is_given && is_set(key) {
                notes.push(format!("`{flag}` has no effect, since `--set {key}` wins over it"));
            }
        }
        for (key, flag, is_given) in [
            ("train.seed", "--seed", common.seed.is_some()),
            ("runtime.device", "--device", common.device != DeviceRequest::Auto),
            ("runtime.dtype", "--dtype", common.dtype.is_some()),
            ("runtime.rank_timeout", "--rank-timeout", common.rank_timeout.is_some()),
        ] {
            if is_given && is_set(key) {
                notes.push(format!("`--set {key}` has no effect, since `{flag}` wins over it"));
            }
        }
        notes
    }
}

pub fn run(args: &Args, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
    let ((config, ignored), folder) = (args.config(common, ranks.size())?, args.folder());
    if !ignored.is_empty() && ranks.is_first() {
        console.notice(&format!("these keys of RAE's config have no effect here: {}", ignored.join(", ")));
    }
    if ranks.is_first() {
        for note in args.overridden(common) {
            console.notice(&note);
        }
    }
    if let Some(file) = args.config.as_deref().filter(|_| !args.resume) {
        super::outputs::refuse_to_replace(&folder.join("run.toml"), &[expand_home(file)])?;
    }
    if config.data.train.is_none() && ranks.is_first() {
        console.notice("there is no `--data`, so the built-in photos are used");
    }
    let announcer = console.clone();
    let stop =
        interrupt::catch(move || announcer.status("saving a checkpoint and stopping; Ctrl-C again stops at once"))?;
    let mut display = Display {
        console,
        ranks: ranks.size(),
        bar: ProgressBar::hidden(),
        logged: Instant::now(),
        sheet: None,
        is_flattered: false,
    };
    let summary = Run::new(config, &folder)
        .resume(args.resume || journal::is_restart())
        .runtime(common.runtime_options(console)?)
        .hub(common.hub(console).stop_when(stop.clone()))
        .default_images(embedded::photos())
        .stop_when(stop)
        .ranks(ranks)
        .on_progress(|progress| display.show(progress))
        .train()?;
    console.result(&summary, describe(&summary, &folder, &display));
    Ok(u8::from(summary.interrupted))
}

struct Display<'a> {
    console: &'a Console,
    ranks: usize,
    bar: ProgressBar,
    logged: Instant,
    sheet: Option<PathBuf>,
    /// Whether PSNR and SSIM flatter the model, and so are not shown unless they are monitored.
    is_flattered: bool,
}

impl Display<'_> {
    /// A validation's figures, with the one called `first` in front.
    fn figures(&self, validation: &Validation, first: &str) -> String {
        let is_shown = |name: &str| !self.is_flattered || name == first;
        let mut figures = [
            ("loss", Some(format!("loss {:.4}", validation.loss))),
            ("psnr", is_shown("psnr").then(|| format!("PSNR {:.2} dB", validation.psnr))),
            ("ssim", is_shown("ssim").then(|| format!("SSIM {:.3}", validation.ssim))),
            ("lpips", validation.lpips.map(|lpips| format!("LPIPS {lpips:.4}"))),
            ("fid", validation.fid.map(|fid| format!("rFID {fid:.3}"))),
        ];
        figures.sort_by_key(|(name, _)| *name != first);
        figures.into_iter().filter_map(|(_, text)| text).collect::<Vec<_>>().join(", ")
    }

    fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Started { step, steps, parameters, images, runtime, has_normalised_targets, .. } => {
                self.is_flattered = has_normalised_targets;
                let (millions, device, dtype) = (parameters as f64 / 1e6, runtime.device, runtime.dtype);
                let others =
                    if self.ranks > 1 { format!(", as the first of {} ranks", self.ranks) } else { String::new() };
                self.console.status(format_args!(
                    "training {millions:.1} M parameters on {images} images, on {device} in {dtype}{others}"
                ));
                self.bar =
                    self.console.bar(steps, "[{bar:30}] step {pos}/{len}  {msg}  {eta} left").with_position(step);
                self.bar.reset_eta();
            }
            Progress::Stepped { step, images_per_s, .. } => {
                self.bar.set_message(format!("loss {:.4}  {images_per_s:.1} images/s", step.loss));
                self.bar.set_position(step.step);
                if self.bar.is_hidden() && self.logged.elapsed() > LOG_INTERVAL {
                    let (steps, left) = (self.bar.length().unwrap_or_default(), HumanDuration(self.bar.eta()));
                    self.console.status(format_args!(
                        "step {}/{steps}  {}  {left} left",
                        step.step,
                        self.bar.message()
                    ));
                    self.logged = Instant::now();
                }
            }
            Progress::Validated { validation, sheet, .. } => {
                self.console.status(format_args!(
                    "step {}: validation {}",
                    validation.step,
                    self.figures(validation, "loss")
                ));
                self.sheet = Some(sheet.into());
            }
            _ => {}
        }
    }
}

fn describe(summary: &RunSummary, folder: &Path, display: &Display) -> String {
    let shown = |path: &Path| escape::line(&path.to_string_lossy());
    let RunSummary { steps, loss, images, val_images, .. } = summary;
    let mut lines = Vec::new();
    if summary.interrupted {
        let folder = quote(&shown(folder));
        lines.push(format!("stopped after step {steps}. Go on with `sconce train --out {folder} --resume`"));
    } else {
        let ending = if summary.stopped_early { "stopped early after" } else { "finished" };
        lines.push(format!("{ending} {steps} steps with loss {loss:.4}"));
    }
    let skipped = summary.skipped.len();
    lines.push(format!(
        "images    {images} for training and {val_images} for validation, {skipped} skipped as unreadable"
    ));
    if let Some(model) = &summary.model {
        if let Some(best) = summary.best {
            lines.push(format!("best      {}, after step {}", display.figures(&best, &summary.monitor), best.step));
        }
        if let Some(sheet) = &display.sheet {
            lines.push(format!("pictures  {}", shown(sheet)));
        }
        lines.push(format!("model     {}", shown(model)));
    }
    lines.join("\n")
}
