//! One fault that the tool reported.

use std::fmt;

use serde::Serialize;

/// The class of a [`Finding`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// A read or write outside every allocation.
    OutOfBounds,
    /// An access at an address that its size does not divide.
    Misaligned,
    /// A read of memory that nothing wrote.
    Uninitialized,
    /// Two accesses to shared memory with no barrier between them.
    Race,
    /// A barrier that is misused.
    Barrier,
    /// A CUDA call that returned an error.
    ApiError,
    /// Anything else, such as a trap.
    #[default]
    Other,
}

/// A place in a kernel's source. It is known only for kernels compiled with line info.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SourceLine {
    /// The file's name.
    pub file: String,
    /// The line, counting from 1.
    pub line: u32,
}

/// Where an access lies in relation to an [`Allocation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// Below its first byte.
    Before,
    /// It starts within it.
    Inside,
    /// Above its last byte.
    After,
}

/// The allocation nearest to a faulty access.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Allocation {
    /// Its first byte.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// Where the access lies.
    pub side: Side,
    /// The bytes from the access to its nearest byte: 1 just past the end, and 0 inside.
    pub distance: u64,
}

/// One fault. Reports of the same fault from many threads are merged, and the details are the first one's.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its class.
    pub kind: FindingKind,
    /// The tool's own words, such as `Invalid __global__ write of size 4 bytes`.
    pub description: String,
    /// The kernel that was running.
    pub kernel: Option<String>,
    /// The line that faulted.
    pub source: Option<SourceLine>,
    /// The lines that led there from the kernel, innermost first, if it faulted in a function that the kernel calls.
    pub called_from: Vec<SourceLine>,
    /// The other accesses of a race.
    pub races_with: Vec<SourceLine>,
    /// The size of the access.
    pub access_bytes: Option<u64>,
    /// The address of the access.
    pub address: Option<u64>,
    /// The allocation nearest to that address.
    pub allocation: Option<Allocation>,
    /// How many times the log reports it.
    pub count: usize,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.distance == 1 { "byte" } else { "bytes" };
        match self.side {
            Side::Before => write!(f, "{} {unit} before", self.distance)?,
            Side::Inside => f.write_str("inside")?,
            Side::After => write!(f, "{} {unit} after", self.distance)?,
        }
        write!(f, " the allocation of {} bytes at {:#x}", self.bytes, self.address)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)?;
        if self.kind == FindingKind::Misaligned {
            f.write_str(", misaligned")?;
        }
        if self.count > 1 {
            write!(f, " (reported {} times)", self.count)?;
        }
        if let Some(kernel) = &self.kernel {
            write!(f, "\n  kernel   {kernel}\n  source   ")?;
            match &self.source {
                Some(source) => write!(f, "{source}")?,
                None => f.write_str("unknown: compile the kernel with -lineinfo")?,
            }
        }
        self.called_from.iter().try_for_each(|line| write!(f, ", called from {line}"))?;
        self.races_with.iter().try_for_each(|line| write!(f, ", racing with {line}"))?;
        if let Some(address) = self.address {
            write!(f, "\n  address  {address:#x}")?;
        }
        self.allocation.iter().try_for_each(|allocation| write!(f, ", {allocation}"))
    }
}
