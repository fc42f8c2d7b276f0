//! Reduces a row of logits to the few that a sampler can choose, and their normaliser.
//!
//! Token `i` is in stripe `i % 128`, which scatters the common tokens at the start of a vocabulary. Each stripe keeps its
//! four highest logits, so the list holds every token above the highest fourth place. A NaN or an infinity anywhere in
//! the row shows in the normaliser, which makes this the device's non-finite flag too.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::cpu::math::exp;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("shortlist.cu");
/// The stripes that a block takes.
const NEIGHBOURS: usize = 8;
const STRIPES: usize = 128;
const KEPT: usize = 4;
/// A stripe's logits from the highest down, their tokens, and its sum of exponentials relative to the highest.
const RECORD: usize = 2 * KEPT + 1;
pub(crate) const ROW_RECORD: usize = STRIPES * RECORD;

/// The likeliest tokens of one row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortlist {
    /// Tokens and their logits, in no order.
    pub entries: Vec<(u32, f32)>,
    /// No token that is left out has a higher logit.
    pub floor: f32,
    /// The log of the sum of the exponentials of all logits. It is not finite if they have no softmax.
    pub log_sum: f64,
}

impl Backend {
    /// Begins the shortlists of the rows of the f32 `logits`, without waiting for the device.
    pub fn shortlist(&self, logits: &Tensor) -> Result<Tensor> {
        let (rows, width) = logits.dims2()?;
        let output = self.output((rows, ROW_RECORD), Precision::F32)?;
        let (logits, records) = (self.f32_buffer(logits, rows * width)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => self.team.run(rows, &|row| {
                let stripes = simd.run(
                    #[inline(always)]
                    || stripes(logits, row * width, width),
                );
                records.write(row * ROW_RECORD, stripes.as_flattened());
            }),
            Engine::Gpu(gpu) => {
                let launch =
                    Launch::new(&SOURCE, "shortlist").grid(rows * STRIPES / NEIGHBOURS, 32 * NEIGHBOURS).overlapping();
                gpu.launch(&launch, &[&logits, &records, &width])?;
            }
        }
        Ok(output)
    }

    /// Waits for what [`Self::shortlist`] began.
    pub fn read_shortlists(&self, records: &Tensor) -> Result<Vec<Shortlist>> {
        let read = |row: &[f32]| {
            let stripes = row.as_chunks::<RECORD>().0;
            let (max, sum) = normaliser(row);
            let mut entries = Vec::with_capacity(STRIPES * KEPT);
            for stripe in stripes {
                let places = (0..KEPT).map(|place| (stripe[KEPT + place] as u32, stripe[place]));
                entries.extend(places.filter(|(_, logit)| *logit > f32::NEG_INFINITY));
            }
            Shortlist { entries, floor: highest(row, KEPT - 1), log_sum: f64::from(max) + sum.ln() }
        };
        Ok(self.download(records)?.chunks(ROW_RECORD).map(read).collect())
    }
}

fn highest(row: &[f32], place: usize) -> f32 {
    row.chunks(RECORD).map(|stripe| stripe[place]).fold(f32::NEG_INFINITY, f32::max)
}

/// From a row's records: its highest logit, and the sum of all exponentials relative to that.
pub(crate) fn normaliser(row: &[f32]) -> (f32, f64) {
    let max = highest(row, 0);
    (max, row.chunks(RECORD).map(|stripe| f64::from(stripe[2 * KEPT] * exp(stripe[0] - max))).sum())
}

#[inline(always)]
fn stripes(logits: Buffer, start: usize, width: usize) -> [[f32; RECORD]; STRIPES] {
    let (mut best, mut tokens) = ([[f32::NEG_INFINITY; STRIPES]; KEPT], [[0.0; STRIPES]; KEPT]);
    let line = |first: usize| {
        let mut values = [f32::NEG_INFINITY; STRIPES];
        logits.read(start + first, &mut values[..STRIPES.min(width - first)]);
        values
    };
    for first in (0..width).step_by(STRIPES) {
        let (mut values, mut ids) = (line(first), std::array::from_fn::<_, STRIPES, _>(|i| (first + i) as i32 as f32));
        // Each value sinks through the places, without a branch.
        for (best, tokens) in best.iter_mut().zip(&mut tokens) {
            for i in 0..STRIPES {
                let (old, new) = ((best[i], tokens[i]), (values[i], ids[i]));
                ((best[i], tokens[i]), (values[i], ids[i])) = if new.0 > old.0 { (new, old) } else { (old, new) };
            }
        }
    }
    let mut sums = [0.0; STRIPES];
    for first in (0..width).step_by(STRIPES) {
        for ((sum, value), max) in sums.iter_mut().zip(line(first)).zip(&best[0]) {
            *sum += exp(value - max.max(f32::MIN));
        }
    }
    std::array::from_fn(|i| {
        std::array::from_fn(|field| [&best[..], &tokens, std::slice::from_ref(&sums)][field / KEPT][field % KEPT][i])
    })
}
