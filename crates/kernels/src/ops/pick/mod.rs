//! Chooses each row's token where its logits are, so that four numbers a row go to the host.
//!
//! A GPU draws as the host's sampler would from the same uniform number. It leaves a row to the host if its filters
//! reach past the several hundred likeliest tokens. The CPU is the host, so it leaves every draw.

pub(crate) mod reference;

use candle_core::Tensor;

use crate::backend::Engine;
use crate::gpu::{Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::shortlist::{ROW_RECORD, normaliser};
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("pick.cu");
/// The token or -1, its logit, the highest logit, and the sum of all exponentials relative to that.
const RECORD: usize = 4;
/// In place of a token in `Pick` of `pick.cu`.
const DRAW: u32 = u32::MAX;
const NOTHING: u32 = u32::MAX - 1;

/// What is wanted of a row of logits, beside its normaliser.
#[derive(Clone, Copy, Debug)]
pub enum Pick {
    /// Nothing else.
    Nothing,
    /// This token's logit.
    Token(u32),
    /// A token, and its logit.
    Draw(Draw),
}

/// One draw through transformers' filters, in their order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Draw {
    /// Divides the logits. 0 is greedy.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    /// 1 keeps all. Below that, tokens are counted off from the likeliest down, and otherwise by their ids.
    pub top_p: f32,
    /// 0 keeps all.
    pub min_p: f32,
    /// Only ids below this are drawn.
    pub tokens: usize,
    /// From 0 up to 1.
    pub uniform: f64,
}

/// What came of a [`Pick`].
#[derive(Clone, Copy, Debug)]
pub struct Picked {
    /// The token and its logit, unless that is left to the host.
    pub choice: Option<(u32, f32)>,
    /// The log of the sum of the exponentials of all logits. It is not finite if they have no softmax.
    pub log_sum: f64,
}

impl Pick {
    /// As `Pick` in `pick.cu`.
    fn words(self, width: usize) -> [u32; 8] {
        let (token, draw) = match self {
            Self::Nothing => (NOTHING, Draw::default()),
            Self::Token(token) => (token, Draw::default()),
            Self::Draw(draw) => (DRAW, draw),
        };
        let tokens = draw.tokens.min(width);
        let top_k = if draw.top_k < tokens { draw.top_k } else { 0 };
        let uniform = draw.uniform.to_bits();
        let [temperature, top_p, min_p] = [draw.temperature, draw.top_p, draw.min_p].map(f32::to_bits);
        [uniform as u32, (uniform >> 32) as u32, token, tokens as u32, top_k as u32, temperature, top_p, min_p]
    }
}

impl Backend {
    /// Begins `picks` from the first rows of the f32 `logits`, whose [`Self::shortlist`] has begun. It does not wait.
    pub fn pick(&self, logits: &Tensor, shortlists: &Tensor, picks: &[Pick]) -> Result<Tensor> {
        let (rows, width) = logits.dims2()?;
        if picks.len() > rows || picks.iter().any(|pick| matches!(*pick, Pick::Token(id) if id as usize >= width)) {
            return Err(Error::input("a token was asked for that the logits do not have"));
        }
        let output = self.output((picks.len(), RECORD), Precision::F32)?;
        let records = Buffer::of(&output)?;
        let logits = self.f32_buffer(logits, rows * width)?;
        let shortlists = self.f32_buffer(shortlists, rows * ROW_RECORD)?;
        match &self.engine {
            Engine::Cpu(_) => {
                for (row, pick) in picks.iter().enumerate() {
                    let (max, sum) = normaliser(&shortlists.values(row * ROW_RECORD, ROW_RECORD));
                    let [token, logit] = match *pick {
                        Pick::Token(token) => [token as f32, logits.get(row * width + token as usize)],
                        _ => [-1.0, 0.0],
                    };
                    records.write(row * RECORD, &[token, logit, max, sum as f32]);
                }
            }
            Engine::Gpu(_) if picks.is_empty() => {}
            Engine::Gpu(gpu) => {
                let table = Tensor::from_iter(picks.iter().flat_map(|pick| pick.words(width)), self.device())?;
                let launch = Launch::new(&SOURCE, "pick").grid(picks.len(), 1024);
                gpu.launch(&launch, &[&logits, &shortlists, &Buffer::of(&table)?, &records, &width])?;
            }
        }
        Ok(output)
    }

    /// Waits for what [`Self::pick`] began.
    pub fn read_picks(&self, records: &Tensor) -> Result<Vec<Picked>> {
        let read = |&[token, logit, max, sum]: &[f32; RECORD]| Picked {
            choice: (token >= 0.0).then_some((token as u32, logit)),
            log_sum: f64::from(max) + f64::from(sum).ln(),
        };
        Ok(self.download(records)?.as_chunks().0.iter().map(read).collect())
    }
}
