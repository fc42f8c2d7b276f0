//! A mixture of experts. The host routes, and each chosen expert then runs once on all of its tokens.

use candle_core::Tensor;
use sconce_runtime::ops::{Epilogue, RmsNorm};
use sconce_runtime::{Error, ErrorKind, Precision, Result};

use super::MoeConfig;
use super::linear::Linear;
use super::model::{Mlp, pick_rows};

pub(super) struct Experts {
    pub(super) router: Linear,
    pub(super) experts: Vec<Mlp>,
    pub(super) config: MoeConfig,
}

/// One token's share of one expert.
struct Visit {
    expert: usize,
    token: u32,
    share: f32,
}

impl Experts {
    /// `x` plus each token's experts.
    pub(super) fn forward(&self, x: &Tensor, norm: RmsNorm) -> Result<Tensor> {
        let site = &self.router.site;
        let visits =
            self.route(&site.download(&self.router.forward(x, Some(norm), Epilogue::For(Precision::F32))?)?)?;
        let tokens = Tensor::from_iter(visits.iter().map(|visit| visit.token), x.device())?;
        let shares = Tensor::from_iter(visits.iter().map(|visit| visit.share), x.device())?;
        let (sums, mut first) = (site.duplicate(x)?, 0);
        for visits in visits.chunk_by(|a, b| a.expert == b.expert) {
            let (tokens, shares) = (tokens.narrow(0, first, visits.len())?, shares.narrow(0, first, visits.len())?);
            let y = self.experts[visits[0].expert].forward(
                &pick_rows(site, x, &tokens)?,
                norm,
                Epilogue::For(Precision::F32),
            )?;
            site.add_rows(&sums, &y, &tokens, &shares)?;
            first += visits.len();
        }
        Ok(sums)
    }

    /// Every token's likeliest experts, in the order of the experts.
    fn route(&self, logits: &[f32]) -> Result<Vec<Visit>> {
        let MoeConfig { num_experts, num_experts_per_tok: chosen, norm_topk_prob, .. } = self.config;
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::new(
                ErrorKind::NonFinite,
                format!("the output of {} is not finite", self.router.site.path()),
            ));
        }
        let mut visits = Vec::new();
        for (token, logits) in (0..).zip(logits.chunks(num_experts)) {
            let mut ranked: Vec<usize> = (0..num_experts).collect();
            ranked.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
            let weight = |expert: &usize| (logits[*expert] - logits[ranked[0]]).exp();
            let total: f32 = ranked[..if norm_topk_prob { chosen } else { num_experts }].iter().map(weight).sum();
            visits.extend(ranked[..chosen].iter().map(|&expert| Visit {
                expert,
                token,
                share: weight(&expert) / total,
            }));
        }
        visits.sort_by_key(|visit| visit.expert);
        Ok(visits)
    }
}
