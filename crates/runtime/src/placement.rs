//! Which device a saved tensor or config lands on, here and now.
//!
//! A file remembers the device it was saved from, and that device may not exist on this machine. The rule is the
//! pure function [`place`], over a [`Topology`] that the caller describes, so deciding opens no CUDA context and
//! every machine can be tested on any other.
//!
//! ```
//! use sconce_runtime::placement::{DeviceId, DeviceMap, DeviceRequest, Topology, place};
//!
//! let one_gpu = Topology::new(1);
//! let placed = place(Some("cuda:1"), DeviceRequest::Auto, &DeviceMap::default(), &one_gpu)?;
//! assert_eq!(placed.device, DeviceId::Cuda(0));
//! let placed = place(Some("cuda:1"), DeviceRequest::Auto, &DeviceMap::parse(["cuda:1=cpu"])?, &one_gpu)?;
//! assert_eq!(placed.device, DeviceId::Cpu);
//! # Ok::<(), sconce_runtime::Error>(())
//! ```

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

/// A device that Sconce can compute on. Written `cpu` or `cuda:N`; `cuda` means `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The host.
    Cpu,
    /// The GPU with this ordinal, counted among the visible ones.
    Cuda(usize),
}

/// The device that the user asked for. Written `auto` or as a [`DeviceId`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceRequest {
    /// The saved device if it exists, or else the best one present.
    #[default]
    Auto,
    /// This device or an error.
    Exactly(DeviceId),
}

/// A device of any framework, such as `cuda:1`, `mps` or `xla:0`. No ordinal means ordinal 0.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Tag {
    kind: String,
    ordinal: usize,
}

impl Tag {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let (kind, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        let well_formed = kind.starts_with(|c: char| c.is_ascii_alphabetic())
            && kind.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && ordinal.bytes().all(|b| b.is_ascii_digit());
        well_formed.then_some(Self { kind: kind.to_ascii_lowercase(), ordinal: ordinal.parse().ok()? })
    }

    fn device(&self) -> Option<DeviceId> {
        match (self.kind.as_str(), self.ordinal) {
            ("cpu", 0) => Some(DeviceId::Cpu),
            ("cuda", ordinal) => Some(DeviceId::Cuda(ordinal)),
            _ => None,
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = Tag::parse(text).and_then(|tag| tag.device());
        device.ok_or_else(|| Error::input(format!("{text:?} is not a device. Use cpu or cuda:N")))
    }
}

impl FromStr for DeviceRequest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let unknown = |_| Error::input(format!("{text:?} is not a device. Use auto, cpu or cuda:N"));
        text.parse().map(Self::Exactly).map_err(unknown)
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl fmt::Display for DeviceRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Exactly(device) => device.fmt(f),
        }
    }
}

macro_rules! serde_as_string {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
serde_as_string!(DeviceId, DeviceRequest);

/// Where the user wants the contents of each saved device to go.
#[derive(Clone, Debug, Default)]
pub struct DeviceMap {
    entries: Vec<(Tag, DeviceId)>,
}

impl DeviceMap {
    /// Reads entries of the form `FROM=TO`. `FROM` may be another framework's device, such as `mps` or `xla:0`.
    pub fn parse(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mut map = Self::default();
        for entry in entries {
            let entry = entry.as_ref();
            let place = format!("device map entry {entry:?}");
            let malformed = || Error::input(format!("{place} is not FROM=TO, such as cuda:1=cuda:0"));
            let (from, to) = entry.split_once('=').ok_or_else(malformed)?;
            let from = Tag::parse(from).ok_or_else(malformed)?;
            let to: DeviceId = to.parse().map_err(|error: Error| error.within(&place))?;
            if let Some(earlier) = map.target(&from).filter(|&earlier| earlier != to) {
                return Err(Error::input(format!("{place} contradicts an earlier one, which says {earlier}")));
            }
            map.entries.push((from, to));
        }
        Ok(map)
    }

    fn target(&self, saved: &Tag) -> Option<DeviceId> {
        self.entries.iter().find(|(from, _)| from == saved).map(|&(_, to)| to)
    }
}

/// The devices of a machine.
#[derive(Clone, Debug)]
pub struct Topology {
    gpus: usize,
    visible_devices: Option<String>,
    why_no_gpu: Option<String>,
}

impl Topology {
    /// A CPU and this many GPUs, as the driver counts them.
    pub fn new(gpus: usize) -> Self {
        Self { gpus, visible_devices: None, why_no_gpu: None }
    }

    /// The text of `CUDA_VISIBLE_DEVICES`. The driver has already applied it, so it is only quoted in messages.
    #[must_use]
    pub(crate) fn visible_devices(mut self, text: Option<String>) -> Self {
        self.visible_devices = text;
        self
    }

    /// What messages say when there is no GPU, such as "this build has no CUDA support".
    #[must_use]
    pub(crate) fn why_no_gpu(mut self, reason: String) -> Self {
        self.why_no_gpu = Some(reason);
        self
    }

    fn has(&self, device: DeviceId) -> bool {
        match device {
            DeviceId::Cpu => true,
            DeviceId::Cuda(ordinal) => ordinal < self.gpus,
        }
    }

    fn best(&self) -> DeviceId {
        if self.gpus > 0 { DeviceId::Cuda(0) } else { DeviceId::Cpu }
    }

    /// Why a GPU that the user expects may be missing: a remark in brackets, or nothing.
    fn remark(&self) -> String {
        let why = self.why_no_gpu.clone().filter(|_| self.gpus == 0);
        let visible = self.visible_devices.as_ref().map(|text| format!("CUDA_VISIBLE_DEVICES={text:?}"));
        let reasons: Vec<String> = why.into_iter().chain(visible).collect();
        if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) }
    }

    fn require(&self, device: DeviceId, role: &str) -> Result<()> {
        if self.has(device) {
            return Ok(());
        }
        let gpus: String = (0..self.gpus).map(|ordinal| format!(", {}", DeviceId::Cuda(ordinal))).collect();
        Err(Error::input(format!("{role} {device} does not exist{}. Available devices: cpu{gpus}", self.remark())))
    }
}

/// The outcome of [`place`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Where to load. It exists.
    pub device: DeviceId,
    /// One line for the user, when the saved device is missing and they did not say where to go instead.
    pub note: Option<String>,
}

/// Decides where something saved on the device `saved` is loaded.
///
/// A matching entry of `map` wins, then an explicit `request`, then the saved device if it exists, then the first
/// GPU, then the CPU. A device that the user named and that does not exist is an error, even if it would go unused.
pub fn place(saved: Option<&str>, request: DeviceRequest, map: &DeviceMap, topology: &Topology) -> Result<Placement> {
    let requested = match request {
        DeviceRequest::Auto => None,
        DeviceRequest::Exactly(device) => topology.require(device, "device").map(|()| Some(device))?,
    };
    for &(_, target) in &map.entries {
        topology.require(target, "the device map's target")?;
    }
    let tag = saved.and_then(Tag::parse);
    let mapped = tag.as_ref().and_then(|tag| map.target(tag));
    let kept = tag.and_then(|tag| tag.device()).filter(|&device| topology.has(device));
    if let Some(device) = mapped.or(requested).or(kept) {
        return Ok(Placement { device, note: None });
    }
    let device = topology.best();
    let note = saved.map(|saved| {
        format!("saved on {}, which is not available here{}; using {device}", saved.escape_debug(), topology.remark())
    });
    Ok(Placement { device, note })
}

#[cfg(test)]
mod tests {
    use super::DeviceId::{Cpu, Cuda};
    use super::DeviceRequest::{Auto, Exactly};
    use super::*;
    use crate::ErrorKind;

    fn map(entries: &[&str]) -> Result<DeviceMap> {
        DeviceMap::parse(entries)
    }

    #[test]
    fn the_rule_holds_in_each_kind_of_case() {
        // Saved, request, map, GPUs; then the device, and whether the user is told.
        let cases: [(_, _, &[&str], _, _, _); 16] = [
            (None, Auto, &[], 0, Cpu, false),
            (None, Auto, &["cpu=cuda:1"], 2, Cuda(0), false),
            (Some("cpu"), Auto, &[], 2, Cpu, false),
            (Some("cuda"), Auto, &[], 2, Cuda(0), false),
            (Some("cuda:1"), Auto, &[], 2, Cuda(1), false),
            (Some("cuda:1"), Auto, &[], 1, Cuda(0), true),
            (Some("cuda:1"), Auto, &[], 0, Cpu, true),
            (Some("mps:0"), Auto, &[], 1, Cuda(0), true),
            (Some("no such\ntag"), Auto, &[], 0, Cpu, true),
            (Some("cuda:1"), Exactly(Cpu), &[], 2, Cpu, false),
            (Some("cpu"), Exactly(Cuda(1)), &[], 2, Cuda(1), false),
            (Some("cuda:1"), Exactly(Cpu), &["cuda:1=cuda:0"], 2, Cuda(0), false),
            (Some("cuda:1"), Exactly(Cpu), &["cuda:2=cuda:0"], 2, Cpu, false),
            (Some("cuda:1"), Auto, &["cuda:1=cuda:0", "cuda:0=cuda:1"], 2, Cuda(0), false),
            (Some("mps:0"), Auto, &["mps=cpu"], 1, Cpu, false),
            (Some("xla:1"), Auto, &["xla:0=cpu"], 1, Cuda(0), true),
        ];
        for (saved, request, entries, gpus, device, told) in cases {
            let got = place(saved, request, &map(entries).unwrap(), &Topology::new(gpus)).unwrap();
            assert_eq!((got.device, got.note.is_some()), (device, told), "{saved:?} {request} {entries:?} {gpus}");
            assert!(!got.note.unwrap_or_default().contains('\n'));
        }
    }

    #[test]
    fn every_ordinal_on_every_topology_lands_on_a_device_that_exists() {
        for (gpus, ordinal) in (0..=8).flat_map(|gpus| (0..16).map(move |ordinal| (gpus, ordinal))) {
            let (topology, none, tag) = (Topology::new(gpus), DeviceMap::default(), format!("cuda:{ordinal}"));
            let exists = ordinal < gpus;
            let saved = place(Some(&tag), Auto, &none, &topology).unwrap();
            assert!(topology.has(saved.device));
            assert_eq!((saved.device == Cuda(ordinal), saved.note.is_none()), (exists, exists));
            assert_eq!(saved.device == Cpu, gpus == 0);
            assert_eq!(place(None, Exactly(Cuda(ordinal)), &none, &topology).is_ok(), exists);
            assert_eq!(place(None, Auto, &map(&[&format!("mps={tag}")]).unwrap(), &topology).is_ok(), exists);
        }
    }

    #[test]
    fn messages_say_what_exists_and_why() {
        let hidden = Topology::new(2).visible_devices(Some("4,5".into())).why_no_gpu("unused".into());
        let error = place(None, Exactly(Cuda(7)), &DeviceMap::default(), &hidden).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_eq!(
            error.to_string(),
            "device cuda:7 does not exist (CUDA_VISIBLE_DEVICES=\"4,5\"). Available devices: cpu, cuda:0, cuda:1"
        );
        let laptop = Topology::new(0).why_no_gpu("no driver".into());
        let note = place(Some("cuda:1"), Auto, &DeviceMap::default(), &laptop).unwrap().note.unwrap();
        assert_eq!(note, "saved on cuda:1, which is not available here (no driver); using cpu");
    }

    #[test]
    fn devices_are_strings_in_configs() {
        for (text, request) in [("\"auto\"", Auto), ("\"cpu\"", Exactly(Cpu)), ("\"cuda:3\"", Exactly(Cuda(3)))] {
            assert_eq!(serde_json::from_str::<DeviceRequest>(text).unwrap(), request);
            assert_eq!(serde_json::to_string(&request).unwrap(), text);
        }
        assert_eq!(serde_json::from_str::<DeviceId>("\"cuda\"").unwrap(), Cuda(0));
    }

    #[test]
    fn malformed_devices_and_maps_are_input_errors() {
        for text in ["", "gpu", "mps", "0", "cuda:", "cuda:-1", "cuda:+1", "cuda:0:1", "cuda:99999999999999999999"] {
            assert_eq!(text.parse::<DeviceRequest>().unwrap_err().kind(), ErrorKind::Input, "{text}");
        }
        for entries in [&["cuda:1"][..], &["=cpu"], &["1=cpu"], &["cpu=mps"], &["cuda=cpu", "cuda:0=cuda:1"]] {
            assert_eq!(map(entries).unwrap_err().kind(), ErrorKind::Input, "{entries:?}");
        }
    }
}
