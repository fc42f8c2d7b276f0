//! Where toolkits, conda and pip put compute-sanitizer.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::{Error, Result};

const OVERRIDE: &str = "SCONCE_SANITIZER";
const PREFIX_VARIABLES: [&str; 5] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX", "VIRTUAL_ENV"];
const SYSTEM_PREFIXES: [&str; 4] = ["usr/local/cuda", "usr/local/cuda*", "opt/cuda", "usr/local"];
const FOLDERS_IN_A_PREFIX: [&str; 4] =
    ["bin", "compute-sanitizer", "lib/python*/site-packages/nvidia/*/bin", "lib/python*/dist-packages/nvidia/*/bin"];

/// Searches the places that `variable` names, then the usual ones under `root`.
pub(super) fn sanitizer(variable: impl Fn(&str) -> Option<OsString>, root: &Path) -> Result<PathBuf> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let search_path = variable("PATH").unwrap_or_default();
    if let Some(name) = variable(OVERRIDE) {
        return program(&name, &search_path).ok_or_else(|| {
            Error::input(format!("{OVERRIDE} is {}, which is not a program. Correct it or unset it", name.display()))
        });
    }
    let prefixes = (PREFIX_VARIABLES.into_iter().filter_map(variable).map(PathBuf::from))
        .chain(SYSTEM_PREFIXES.into_iter().flat_map(|pattern| expand(root, pattern)))
        .chain(variable("HOME").map(|home| Path::new(&home).join(".local")));
    let folders = prefixes.flat_map(|prefix| FOLDERS_IN_A_PREFIX.map(|pattern| expand(&prefix, pattern)).concat());
    let name = format!("compute-sanitizer{}", env::consts::EXE_SUFFIX);
    env::split_paths(&search_path).chain(folders).map(|folder| folder.join(&name)).find(|path| runs(path)).ok_or_else(
        || {
            Error::input("compute-sanitizer is not on the PATH, nor in a CUDA toolkit, conda or pip folder").advise(
                format!(
                    "It comes with the CUDA toolkit, or alone by `conda install -c conda-forge cuda-sanitizer-api`. \
             If you have it, set {OVERRIDE} to its path"
                ),
            )
        },
    )
}

/// The file that a shell would run for `name`.
pub(super) fn program(name: &OsStr, search_path: &OsStr) -> Option<PathBuf> {
    if Path::new(name).components().count() > 1 {
        return Some(PathBuf::from(name)).filter(|path| runs(path));
    }
    env::split_paths(search_path).map(|folder| folder.join(name)).find(|path| runs(path))
}

fn runs(path: &Path) -> bool {
    let Ok(metadata) = fs::metadata(path) else { return false };
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o111 == 0 {
        return false;
    }
    metadata.is_file()
}

/// The paths under `base` that fit `pattern`, whose parts may end in `*`. The highest version comes first.
fn expand(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let children = |folder: &PathBuf, part: &str| {
        let Some(stem) = part.strip_suffix('*') else { return vec![folder.join(part)] };
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with(stem))
            .collect();
        names.sort_by_cached_key(|name| {
            name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect::<Vec<u32>>()
        });
        names.iter().rev().map(|name| folder.join(name)).collect()
    };
    pattern
        .split('/')
        .fold(vec![base.to_owned()], |folders, part| folders.iter().flat_map(|folder| children(folder, part)).collect())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn each_place_wins_once_the_ones_before_it_are_empty() {
        let root = tempfile::tempdir().unwrap();
        let variables =
            [("PATH", "path"), ("CUDA_HOME", "toolkit"), ("CONDA_PREFIX", "conda"), ("VIRTUAL_ENV", "venv")];
        let variable = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| root.path().join(value).into())
        };
        let places = [
            "path",
            "toolkit/bin",
            "conda/compute-sanitizer",
            "venv/lib/python3.12/site-packages/nvidia/cu13/bin",
            "usr/local/cuda/bin",
            "usr/local/cuda-12.10/bin",
            "usr/local/cuda-12.9/bin",
            "opt/cuda/bin",
        ]
        .map(|folder| root.path().join(folder).join("compute-sanitizer"));
        for place in &places {
            fs::create_dir_all(place.parent().unwrap()).unwrap();
            fs::write(place, "").unwrap();
            fs::set_permissions(place, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let overridden = |name: &str| if name == OVERRIDE { Some(places[7].clone().into()) } else { variable(name) };
        assert_eq!(sanitizer(overridden, root.path()).unwrap(), places[7]);
        for place in &places {
            assert_eq!(&sanitizer(variable, root.path()).unwrap(), place);
            fs::set_permissions(place, fs::Permissions::from_mode(0o644)).unwrap();
        }
        let missing = sanitizer(variable, root.path()).unwrap_err();
        assert!(missing.kind() == ErrorKind::Input && missing.to_string().contains("conda install"), "{missing}");
        assert!(sanitizer(overridden, root.path()).unwrap_err().to_string().starts_with("SCONCE_SANITIZER is"));
    }
}
