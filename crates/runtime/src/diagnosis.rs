//! What is wrong with a machine's CUDA installation, in plain words and with the cure.

use std::path::Path;

use sconce_kernels::gpu::{self, GpuInfo, Survey};

use crate::libraries::library_mismatch;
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

    #[test]
    fn an_old_driver_and_an_old_gpu_get_their_cures() {
        let gpu = GpuInfo { name: "Tesla T4".into(), capability: 75, memory: 0, multiprocessors: 40, exclusive: false };
        let machine = Machine(Ok(Survey { gpus: vec![gpu], driver_version: 12_040, toolkit_version: 12_080 }));
        let findings = machine.findings(DeviceId::Cuda(0)).join("\n");
        assert!(findings.contains("build with CUDA 12.4") && findings.contains("Tesla T4 has no bf16"), "{findings}");
    }
}
