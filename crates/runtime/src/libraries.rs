//! NVIDIA's libraries in a process, and whether they belong together.

use std::path::{Path, PathBuf};

const NAMES: [&str; 8] = [
    "libcuda.so",
    "libcudart.so",
    "libcublas.so",
    "libcublasLt.so",
    "libnvrtc.so",
    "libnvJitLink.so",
    "libcudnn.so",
    "libnccl.so",
];

pub(crate) fn is_nvidias(path: &Path) -> bool {
    NAMES.iter().any(|name| is_library(path, name))
}

/// The files of NVIDIA's libraries that this process has loaded.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths = maps.lines().filter_map(|line| line.find('/').map(|start| PathBuf::from(&line[start..])));
    let mut paths: Vec<PathBuf> = paths.filter(|path| is_nvidias(path)).collect();
    paths.sort();
    paths.dedup();
    paths
}

fn is_library(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name))
}

pub(crate) fn library_mismatch() -> Option<String> {
    mismatch(&loaded_libraries(), |name| std::env::var(name).ok())
}

/// `cublasGetVersion` answers for libcublasLt, so only the files can show a mix. Of two copies, the first serves.
pub(crate) fn mismatch(libraries: &[PathBuf], variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let find = |name| libraries.iter().find(|path| is_library(path, name));
    let (blas, lt) = (find("libcublas.so")?, find("libcublasLt.so")?);
    let release = |path: &Path| {
        path.to_str()?
            .rsplit_once(".so.")
            .map(|(_, version)| version.to_owned())
            .filter(|version| version.contains('.'))
    };
    if release(blas).zip(release(lt)).map_or(blas.parent() == lt.parent(), |(blas, lt)| blas == lt) {
        return None;
    }
    let brings = |entry: &str, library: &Path| {
        let entry = Path::new(entry).canonicalize().unwrap_or_else(|_| entry.into());
        entry == library || Some(entry.as_path()) == library.parent()
    };
    // The loader takes the first match, so the first entry that holds one of the two is the one that split them.
    let culprit = ["LD_PRELOAD", "LD_LIBRARY_PATH"].into_iter().find_map(|name| {
        let value = variable(name)?;
        let entry = value.split([':', ' ']).find(|entry| brings(entry, blas) || brings(entry, lt))?;
        Some(format!("{name} brings in {entry}: take that entry out, or put both libraries of one release there"))
    });
    Some(format!(
        "libcublas and libcublasLt come from different releases ({} and {}), which makes cuBLAS fail with \
         CUBLAS_STATUS_INVALID_VALUE or crash. {}",
        blas.display(),
        lt.display(),
        culprit.unwrap_or_else(|| "Reinstall cuBLAS so that both come from one release".into())
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diagnose(blas: &str, lt: &str) -> Option<String> {
        mismatch(&[blas.into(), lt.into()], |name| {
            (name == "LD_LIBRARY_PATH").then(|| "/other:/pip/lib:/cuda/lib".into())
        })
    }

    #[test]
    fn a_mixed_pair_is_named_with_the_variable_that_caused_it() {
        let message = diagnose("/pip/lib/libcublas.so.13", "/cuda/lib/libcublasLt.so.13.1.0.3").unwrap();
        for part in
            ["/pip/lib/libcublas.so.13", "/cuda/lib/libcublasLt.so.13.1.0.3", "LD_LIBRARY_PATH brings in /pip/lib"]
        {
            assert!(message.contains(part), "{message}");
        }
        assert!(diagnose("/cuda/lib/libcublas.so.13.0.0.19", "/cuda/lib/libcublasLt.so.13.1.0.3").is_some());
    }

    #[test]
    fn one_release_is_no_mismatch() {
        assert_eq!(diagnose("/pip/lib/libcublas.so.13", "/pip/lib/libcublasLt.so.13"), None);
        assert_eq!(diagnose("/a/libcublas.so.13.1.0.3", "/b/libcublasLt.so.13.1.0.3"), None);
    }
}
