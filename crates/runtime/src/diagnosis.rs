//! What is wrong with a machine's CUDA installation, in plain words and with the cure.

use std::path::{Path, PathBuf};

use sconce_kernels::gpu::{self, GpuInfo, Survey};

use crate::placement::{DeviceId, Topology};
use crate::{Error, Route};

/// What the driver says, or why it says nothing.
pub(crate) struct Machine(pub(crate) Result<Survey, Error>);

impl Machine {
    pub(crate) fn survey() -> Self {
        Self(gpu::survey())
    }

    pub(crate) fn unasked() -> Self {
        Self(Err(Error::failed("the CPU was asked for")))
    }

    pub(crate) fn topology(&self) -> Topology {
        let topology = match &self.0 {
            Ok(survey) => Topology::new(survey.gpus.len()),
            Err(error) => Topology::new(0).why_no_gpu(error.to_string()),
        };
        topology.visible_devices(std::env::var("CUDA_VISIBLE_DEVICES").ok())
    }

    pub(crate) fn gpu(&self, device: DeviceId) -> Option<&GpuInfo> {
        match (&self.0, device) {
            (Ok(survey), DeviceId::Cuda(ordinal)) => survey.gpus.get(ordinal),
            _ => None,
        }
    }

    /// Everything that a person computing on `device` should know.
    pub(crate) fn findings(&self, device: DeviceId) -> Vec<String> {
        let has_driver = Path::new("/dev/nvidiactl").exists();
        match (&self.0, self.gpu(device)) {
            (Ok(survey), Some(gpu)) => {
                [library_mismatch(), old_driver(survey), no_bf16(gpu)].into_iter().flatten().collect()
            }
            (Err(error), _) if cfg!(feature = "cuda") => vec![format!(
                "no usable GPU, so the CPU is used: {error}. Check that `nvidia-smi` works and that CUDA_VISIBLE_DEVICES hides nothing"
            )],
            (Err(error), _) if has_driver => {
                vec![format!("this machine has an NVIDIA driver, but {error}, so the CPU is used")]
            }
            _ => Vec::new(),
        }
    }
}

impl Topology {
    /// The GPUs that this process can see. It opens no context on any of them.
    pub fn detect() -> Self {
        Machine::survey().topology()
    }
}

pub(crate) fn cuda_version(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn old_driver(survey: &Survey) -> Option<String> {
    let [driver, toolkit] = [survey.driver_version, survey.toolkit_version].map(cuda_version);
    (survey.driver_version < survey.toolkit_version).then(|| {
        format!(
            "the driver supports CUDA {driver}, but this program was built with CUDA {toolkit}, so candle's kernels can fail with \
             UNSUPPORTED_PTX_VERSION. Update the driver, or build with CUDA {driver}"
        )
    })
}

fn no_bf16(gpu: &GpuInfo) -> Option<String> {
    (!gpu.has_bf16())
        .then(|| format!("the {} has no bf16, so the default is f32. `--dtype f16` is faster here", gpu.name))
}

/// The files of NVIDIA's libraries that this process has loaded.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths = maps.lines().filter_map(|line| line.find('/').map(|start| PathBuf::from(&line[start..])));
    let ours = |path: &PathBuf| {
        ["libcuda.so", "libcublas.so", "libcublasLt.so", "libnvrtc.so"].iter().any(|name| is_library(path, name))
    };
    let mut paths: Vec<PathBuf> = paths.filter(ours).collect();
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

/// `cublasGetVersion` answers for libcublasLt, so only the files can show a mix.
fn mismatch(libraries: &[PathBuf], variable: impl Fn(&str) -> Option<String>) -> Option<String> {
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

/// Why routes were given up, with the best cure known.
pub(crate) fn explain(failures: &[(Route, String)]) -> String {
    let mut causes: Vec<(String, &str)> = Vec::new();
    for (route, cause) in failures {
        match causes.last_mut() {
            Some((routes, last)) if last == cause => *routes += &format!(" and {route}"),
            _ => causes.push((route.to_string(), cause)),
        }
    }
    let causes: Vec<String> = causes.iter().map(|(routes, cause)| format!("on {routes}, {cause}")).collect();
    let cure = library_mismatch().unwrap_or_else(|| "`sconce doctor` shows what works on this machine".into());
    format!("{}. {cure}", if causes.is_empty() { "every route failed at start-up".into() } else { causes.join("; ") })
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

    #[test]
    fn an_old_driver_and_an_old_gpu_get_their_cures() {
        let gpu = GpuInfo { name: "Tesla T4".into(), capability: 75, memory: 0, multiprocessors: 40, exclusive: false };
        let machine = Machine(Ok(Survey { gpus: vec![gpu], driver_version: 12_040, toolkit_version: 12_080 }));
        let findings = machine.findings(DeviceId::Cuda(0)).join("\n");
        assert!(findings.contains("build with CUDA 12.4") && findings.contains("Tesla T4 has no bf16"), "{findings}");
    }
}
