//! Which experts each token visits, and the sum of what they give it.

use candle_core::{DType, Tensor};

use crate::backend::Engine;
use crate::gpu::{Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::ops::project::tallest_tile;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("route.cu");
/// `MAX_EXPERTS` there.
const MAX_EXPERTS: usize = 4096;

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// How many each visits.
    pub top: usize,
    /// Whether the probabilities of those are rescaled to add up to 1.
    pub renormalise: bool,
    /// The widest type that the experts compute in.
    pub precision: Precision,
}

/// A token's share of one expert.
#[derive(Clone, Copy, Debug)]
pub struct Visit {
    /// The expert.
    pub expert: usize,
    /// The factor on its output. It is NaN if a logit of the token is not finite.
    pub share: f32,
}

/// The visits of a pass, on the device. They are numbered token after token, likeliest first.
pub struct Routes {
    /// Each visit's expert and its share.
    pub(crate) choices: Tensor,
    pub(crate) shares: Tensor,
    /// The visits, sorted by expert.
    pub(crate) order: Tensor,
    /// For each run of `order` that is multiplied at once: its expert, its start and its length. Spare ones are zeros.
    pub(crate) tiles: Tensor,
    /// The most visits in a tile.
    pub(crate) height: usize,
    pub(crate) top: usize,
    pub(crate) experts: usize,
}

impl Routes {
    /// How many visits there are.
    pub fn visits(&self) -> usize {
        self.choices.elem_count()
    }
}

impl Routing {
    /// The visits of the token that has `logits`. The first expert wins a tie.
    pub fn choose(self, logits: &[f32]) -> Vec<Visit> {
        let mut ranked: Vec<usize> = (0..logits.len()).collect();
        ranked.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
        let weight = |expert: &usize| (logits[*expert] - logits[ranked[0]]).exp();
        let chosen = &ranked[..self.top];
        let mut total: f32 = if self.renormalise { chosen } else { &ranked }.iter().map(weight).sum();
        if !logits.iter().all(|logit| logit.is_finite()) {
            total = f32::NAN;
        }
        chosen.iter().map(|&expert| Visit { expert, share: weight(&expert) / total }).collect()
    }

    /// Room for twice an expert's even share of the visits, so that most experts' weights are read once.
    pub(super) fn tile_height(self, tokens: usize, experts: usize) -> usize {
        let wanted = (2 * tokens * self.top).div_ceil(experts).min(tokens);
        // One token's visits share no expert, and a GPU has a faster kernel for them.
        if tokens == 1 { 1 } else { wanted.next_power_of_two().clamp(8, tallest_tile(self.precision)) }
    }
}

impl Backend {
    /// Whether [`Self::route`] runs here.
    pub fn routes_experts(&self) -> bool {
        self.gpu().is_none_or(|gpu| gpu.info().has_bf16())
    }

    /// Routes the tokens whose f32 `logits` are `[tokens, experts]`. A GPU does not wait for the result.
    pub fn route(&self, logits: &Tensor, routing: Routing) -> Result<Routes> {
        let (tokens, experts) = logits.dims2()?;
        self.route_in_tiles(logits, routing, routing.tile_height(tokens, experts.max(1)))
    }

    pub(super) fn route_in_tiles(&self, logits: &Tensor, routing: Routing, height: usize) -> Result<Routes> {
        let ((tokens, experts), top) = (logits.dims2()?, routing.top);
        let visits = tokens * top;
        if visits == 0 || top > experts || experts > MAX_EXPERTS || visits > i32::MAX as usize / 4 {
            return Err(Error::input(format!("cannot route {tokens} tokens to {top} of {experts} experts")));
        }
        let logits = self.f32_buffer(logits, tokens * experts)?;
        // Only an expert's last tile can be short.
        let tile_count = visits.min(experts + visits / height);
        let Engine::Gpu(gpu) = &self.engine else {
            return self.route_on_cpu(&logits.values(0, logits.len), experts, routing, [tile_count, height]);
        };
        let routes = Routes {
            choices: self.unfilled_indices(gpu, visits)?,
            shares: self.output(visits, Precision::F32)?,
            order: self.unfilled_indices(gpu, visits)?,
            tiles: self.unfilled_indices(gpu, 3 * tile_count)?.reshape((tile_count, 3))?,
            height,
            top,
            experts,
        };
        let [choices, shares, order, tiles] =
            [&routes.choices, &routes.shares, &routes.order, &routes.tiles].map(Buffer::of);
        let launch = Launch::new(&SOURCE, "route").grid(1, 32 * tokens.clamp(4, 32)).overlapping();
        let renormalise = usize::from(routing.renormalise);
        gpu.launch(&launch, &[&logits, &choices?, &shares?, &order?, &tiles?, &experts, &top, &renormalise, &height])?;
        Ok(routes)
    }

    fn unfilled_indices(&self, gpu: &Gpu, len: usize) -> Result<Tensor> {
        // SAFETY: every bit pattern is an integer, and the kernel writes all of them.
        let indices = unsafe { Tensor::empty(len, DType::U32, self.device()) }?;
        gpu.keep_if_recording(&indices);
        Ok(indices)
    }

    fn route_on_cpu(
        &self,
        logits: &[f32],
        experts: usize,
        routing: Routing,
        [tile_count, height]: [usize; 2],
    ) -> Result<Routes> {
        let visits: Vec<Visit> = logits.chunks(experts).flat_map(|logits| routing.choose(logits)).collect();
        let expert_of = |visit: u32| visits[visit as usize].expert as u32;
        let mut order: Vec<u32> = (0..visits.len() as u32).collect();
        order.sort_by_key(|visit| expert_of(*visit));
        let (mut tiles, mut first) = (Vec::new(), 0);
        for tile in order.chunk_by(|a, b| expert_of(*a) == expert_of(*b)).flat_map(|group| group.chunks(height)) {
            tiles.extend([expert_of(tile[0]), first, tile.len() as u32]);
            first += tile.len() as u32;
        }
        tiles.resize(3 * tile_count, 0);
        Ok(Routes {
            choices: Tensor::from_iter(visits.iter().map(|visit| visit.expert as u32), self.device())?,
            shares: Tensor::from_iter(visits.iter().map(|visit| visit.share), self.device())?,
            order: Tensor::new(order, self.device())?,
            tiles: Tensor::from_vec(tiles, (tile_count, 3), self.device())?,
            height,
            top: routing.top,
            experts,
        })
    }

    /// Each row of `residual` plus its token's shares of `outputs`, which has a row for each visit. All are f32.
    pub fn mix_experts(&self, residual: &Tensor, outputs: &Tensor, routes: &Routes) -> Result<Tensor> {
        let ((tokens, width), top) = (residual.dims2()?, routes.top);
        let result = self.output((tokens, width), Precision::F32)?;
        let residual = self.f32_buffer(residual, tokens * width)?;
        let outputs = self.f32_buffer(outputs, tokens * top * width)?;
        let (shares, y) = (self.f32_buffer(&routes.shares, tokens * top)?, Buffer::of(&result)?);
        match &self.engine {
            Engine::Cpu(_) => self.team.run(tokens, &|token| {
                let mut sums = residual.values(token * width, width);
                for visit in token * top..(token + 1) * top {
                    let share = shares.get(visit);
                    sums.iter_mut()
                        .zip(outputs.values(visit * width, width))
                        .for_each(|(sum, value)| *sum += share * value);
                }
                y.write(token * width, &sums);
            }),
            Engine::Gpu(gpu) => {
                let launch = Launch::new(&SOURCE, "mix_experts").threads_for(tokens * width).overlapping();
                gpu.launch(&launch, &[&residual, &outputs, &shares, &y, &width, &top])?;
            }
        }
        Ok(result)
    }
}
