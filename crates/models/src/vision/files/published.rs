//! The released weights that are not on the Hub: where Python's packages keep them, and where their authors do.

use std::env;
use std::path::{Path, PathBuf};

use sconce_formats::sha256;
use sconce_formats::text::expand_home;
use sconce_runtime::{Result, Runtime};

use crate::source::{Hub, Published};

const INCEPTION: Published = Published {
    address: "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth",
    sha256: "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    bytes: 95_628_359,
};
/// pytorch-fid's name for the same file.
const IN_PYTORCH_FID: &str = "pt_inception-2015-12-05-6726825d.pth";

const LPIPS_HEADS: Published = Published {
    address: "https://github.com/richzhang/PerceptualSimilarity/raw/master/lpips/weights/v0.1/vgg.pth",
    sha256: "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
    bytes: 7289,
};

pub(in crate::vision) fn inception(runtime: &Runtime, hub: &Hub) -> Result<PathBuf> {
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| "~/.cache".into());
    let torch = expand_home(&variable("TORCH_HOME").unwrap_or_else(|| caches.join("torch")));
    let kept = [INCEPTION.name(), IN_PYTORCH_FID].map(|name| torch.join("hub/checkpoints").join(name));
    locate(&INCEPTION, kept, "`--inception` or `fid.inception`", runtime, hub)
}

pub(in crate::vision) fn lpips_heads(runtime: &Runtime, hub: &Hub) -> Result<PathBuf> {
    let kept = package_folders().map(|folder| folder.join("lpips/weights/v0.1/vgg.pth"));
    locate(&LPIPS_HEADS, kept, "`--lpips` or `lpips.heads`", runtime, hub)
}

/// The first of the places where `file` may be `kept` that has it, or else a download. `setting` names it by hand.
fn locate(
    file: &Published,
    kept: impl IntoIterator<Item = PathBuf>,
    setting: &str,
    runtime: &Runtime,
    hub: &Hub,
) -> Result<PathBuf> {
    let Some(path) = kept.into_iter().find(|path| path.is_file()) else {
        let advice = format!("Name a copy of {} with {setting}", file.address);
        return file.fetch(hub).map_err(|error| error.advise(advice));
    };
    if sha256(&path)? != file.sha256 {
        let path = path.display();
        runtime.notify(format!("{path} is used, and is not the released file: its figures are not the papers'"));
    }
    Ok(path)
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where pip installs: in the active environment, for the user, and beside the programs on the path. Python is not run.
fn package_folders() -> impl Iterator<Item = PathBuf> {
    let listed = |name: &str| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let beside_programs = listed("PATH").into_iter().filter_map(|programs| programs.parent().map(Path::to_owned));
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let prefixes = prefixes.chain([expand_home(Path::new("~/.local"))]).chain(beside_programs);
    let versions = prefixes.filter_map(|prefix| prefix.join("lib").read_dir().ok()).flatten().flatten();
    let versions = versions.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    let installed = versions.flat_map(|entry| ["site-packages", "dist-packages"].map(|name| entry.path().join(name)));
    listed("PYTHONPATH").into_iter().filter(|folder| folder.is_absolute()).chain(installed)
}
