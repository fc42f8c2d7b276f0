//! Threads and SIMD for the CPU kernels.
//!
//! A kernel is written once as plain loops, and compiled again for each instruction set. No path fuses or reorders
//! arithmetic, and work is cut at fixed sizes, so these kernels give the same bits on every path and thread count.

pub(crate) mod lanes;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod team;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Elements in one task: enough to hide the scheduling, few enough to stay in cache.
pub(crate) const TASK_ELEMENTS: usize = 1 << 14;

/// The vector instructions that CPU kernels may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Simd {
    /// Portable loops only, matrix products included. A GPU then keeps to its portable kernels too.
    None,
    /// What the target always has, such as NEON on ARM64.
    Baseline,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512.
    Avx512,
}

impl Simd {
    const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Baseline, Self::None];

    /// The best that this processor has.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            let wide = is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512vl");
            return if wide { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Baseline
    }

    /// This level and every one below it, best first.
    #[doc(hidden)]
    pub fn and_below(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |level| *level <= self)
    }

    /// Runs `kernel` compiled for this level. It must be an `#[inline(always)]` closure for that to happen.
    #[inline(always)]
    pub(crate) fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl")]
            fn avx512<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            match self {
                // SAFETY: `Backend::cpu` never keeps a level above the detected one.
                Self::Avx2 => return unsafe { avx2(kernel) },
                // SAFETY: as above.
                Self::Avx512 => return unsafe { avx512(kernel) },
                Self::None | Self::Baseline => {}
            }
        }
        kernel()
    }

    /// Cuts `0..items` into ranges of `grain`, runs `task` on them in parallel, and returns the results in order.
    pub(crate) fn map<R: Send>(self, items: usize, grain: usize, task: impl Fn(Range<usize>) -> R + Sync) -> Vec<R> {
        let grain = grain.max(1);
        let run = |index: usize| {
            self.run(
                #[inline(always)]
                || task(index * grain..items.min((index + 1) * grain)),
            )
        };
        match items.div_ceil(grain) {
            1 => vec![run(0)],
            tasks => (0..tasks).into_par_iter().map(run).collect(),
        }
    }

    /// [`Self::map`] over rows of `width` elements.
    pub(crate) fn map_rows<R: Send>(
        self,
        rows: usize,
        width: usize,
        task: impl Fn(Range<usize>) -> R + Sync,
    ) -> Vec<R> {
        self.map(rows, (TASK_ELEMENTS / width.max(1)).max(16), task)
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Simd {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let level = Self::ALL.into_iter().find(|level| level.to_string() == text);
        level.ok_or_else(|| Error::input(format!("unknown SIMD level `{text}`: use none, baseline, avx2 or avx512")))
    }
}
