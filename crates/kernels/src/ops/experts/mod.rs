//! A mixture of experts whose routing never leaves the device, so that one product serves all experts of a layer.

pub(crate) mod reference;
mod route;

use std::fmt;
use std::sync::{Arc, OnceLock};

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

pub use reference::probe_grouped_product;
pub use route::{Routes, Routing, Visit};

use crate::flag::FaultFlag;
use crate::memory::Buffer;
use crate::ops::matrix::{Format, Matrix};
use crate::ops::project::{Projection, ProjectionShape, tallest_tile};
use crate::{Backend, Error, Precision, Result};

/// One projection of all experts of a layer. Clones share their memory.
#[derive(Clone)]
pub struct Stack {
    experts: Vec<Matrix>,
    /// On a GPU, the rows of all of them.
    joined: Option<Matrix>,
    /// Their checksums, one expert's after another's.
    sums: Arc<OnceLock<Tensor>>,
}

/// `y[visit] = x[visit] weights[its expert]ᵀ`, with a gate as in a [`Projection`].
#[derive(Clone, Copy)]
pub struct GroupedProduct<'a> {
    /// A row for each token, or for each visit, in `precision`.
    pub x: &'a Tensor,
    /// The visits.
    pub routes: &'a Routes,
    /// `[n, k]` for each expert.
    pub weights: &'a Stack,
    /// Weights of the same shape and format, whose products are gated.
    pub up: Option<&'a Stack>,
    /// `[visits, n]`.
    pub y: &'a Tensor,
    /// Gets the f32 `[1 or 2, visits, n]` from before the gate and the rounding, for a checksum.
    pub products: Option<&'a Tensor>,
    /// The type that the operands are rounded to, at most.
    pub precision: Precision,
    /// Whether a GPU may take f32 as TF32.
    pub tf32: bool,
}

/// Everything about a [`GroupedProduct`] that decides which code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupedShape {
    /// Its tokens are the visits.
    pub each: ProjectionShape,
    height: usize,
    /// Whether a token's visits read the same row.
    fans_out: bool,
}

impl Stack {
    /// The format of every expert.
    pub fn format(&self) -> Format {
        self.experts[0].format()
    }

    /// The rows and columns of every expert.
    pub fn shape(&self) -> [usize; 2] {
        self.experts[0].shape()
    }
}

impl<'a> GroupedProduct<'a> {
    /// As if every visit were to `expert`.
    fn projection(&self, expert: usize) -> Projection<'a> {
        let Self { x, y, products, precision, tf32, .. } = *self;
        let (weights, up) = (&self.weights.experts[expert], self.up.map(|up| &up.experts[expert]));
        Projection { x, norm: None, weights, up, residual: None, y, products, precision, tf32 }
    }

    /// Its sizes, types and options.
    pub fn shape(&self) -> Result<GroupedShape> {
        let each = self.projection(0).shape()?;
        Ok(GroupedShape { each, height: self.routes.height, fans_out: self.x.dim(0)? < each.tokens })
    }

    /// How many visits in a row read the same row of `x`.
    fn fan_out(&self) -> Result<usize> {
        let Self { routes, weights, up, .. } = *self;
        let fan_out = if self.shape()?.fans_out { routes.top } else { 1 };
        let has_all_experts = [weights].into_iter().chain(up).all(|stack| stack.experts.len() == routes.experts);
        if !has_all_experts || [self.x.dim(0)? * fan_out, self.y.dim(0)?] != [routes.visits(); 2] {
            return Err(Error::input(format!("the operands of {} do not agree with its routes", self.shape()?)));
        }
        Ok(fan_out)
    }
}

impl GroupedShape {
    /// A shape that runs the same code, and stands for all that have more visits or rows.
    #[must_use]
    pub fn to_probe(self) -> Self {
        Self { each: self.each.resized(0, self.each.n.min(256 + self.each.n % 128)), ..self }
    }
}

impl fmt::Display for GroupedShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, grouped by expert", self.each)
    }
}

impl Backend {
    /// The placed `experts` as a stack. `None` unless they are alike and, on a GPU, were placed together.
    pub fn stack(&self, experts: Vec<Matrix>) -> Option<Stack> {
        let (first, others) = experts.split_first()?;
        if others.iter().any(|other| (other.format(), other.shape()) != (first.format(), first.shape())) {
            return None;
        }
        let joined = match self.gpu() {
            Some(_) => Some(others.iter().try_fold(first.clone(), |joined, next| joined.joined_to(next))?),
            None => None,
        };
        Some(Stack { experts, joined, sums: Arc::default() })
    }

    /// Whether [`Self::project_grouped`] takes `shape`. A GPU needs its tensor cores, and weights of 16 bits or fewer.
    pub fn projects_grouped(&self, &GroupedShape { each, height, .. }: &GroupedShape) -> bool {
        let has_kernel = each.format != Format::F32 && height <= tallest_tile(each.precision);
        self.gpu().is_none_or(|gpu| has_kernel && each.suits_tensor_cores(gpu))
    }

    /// Computes `product`, unchecked.
    pub fn project_grouped(&self, product: GroupedProduct) -> Result<()> {
        let (shape, fan_out) = (product.shape()?, product.fan_out()?);
        if !self.projects_grouped(&shape) || Precision::of(product.x)? != product.precision {
            return Err(Error::input(format!("the grouped kernels cannot compute {shape} on these tensors")));
        }
        if let Some(gpu) = self.gpu() {
            let operands = self.projection_operands(product.projection(0), fan_out)?;
            return self.launch_tiles(gpu, shape.each, &operands, Some(product.routes));
        }
        let order = product.routes.order.to_vec1::<u32>()?;
        for tile in product.routes.tiles.to_vec2::<u32>()?.into_iter().filter(|tile| tile[2] > 0) {
            let [expert, first, count] = [0, 1, 2].map(|field| tile[field] as usize);
            self.project_visits(product.projection(expert), &order[first..first + count], fan_out)?;
        }
        Ok(())
    }

    /// Computes those rows of `projection` on the CPU.
    fn project_visits(&self, projection: Projection, visits: &[u32], fan_out: usize) -> Result<()> {
        let ProjectionShape { tokens, n, k, .. } = projection.shape()?;
        let (count, matrices) = (visits.len(), 1 + usize::from(projection.up.is_some()));
        let x = self.output((count, k), projection.precision)?;
        let (all_inputs, inputs) = (self.buffer(projection.x, tokens / fan_out * k)?, Buffer::of(&x)?);
        for (index, &visit) in visits.iter().enumerate() {
            inputs.write(index * k, &all_inputs.values(visit as usize / fan_out * k, k));
        }
        let y = self.output((count, n), Precision::F32)?;
        let products = self.output((matrices, count, n), Precision::F32)?;
        self.project(Projection { x: &x, y: &y, products: Some(&products), ..projection })?;

        let scatter = |source: &Tensor, target: &Tensor, matrices: usize| -> Result<()> {
            let (source, target) = (Buffer::of(source)?, self.buffer(target, matrices * tokens * n)?);
            for line in 0..matrices * count {
                target.write((line / count * tokens + visits[line % count] as usize) * n, &source.values(line * n, n));
            }
            Ok(())
        };
        scatter(&y, projection.y, 1)?;
        projection.products.map_or(Ok(()), |kept| scatter(&products, kept, matrices))
    }

    /// Raises `flag` with `label` if any output of `product` is wrong, or is another expert's than its visit chose.
    pub fn checksum_grouped(&self, product: GroupedProduct, flag: &FaultFlag, label: usize) -> Result<()> {
        let sums_of = |stack: &Stack| {
            if let Some(sums) = stack.sums.get() {
                return Ok(sums.clone());
            }
            let matrices = stack.joined.as_ref().map_or(&stack.experts[..], std::slice::from_ref);
            let sums = self.sum_weights(matrices, stack.shape()[0])?;
            Ok(stack.sums.get_or_init(|| sums).clone())
        };
        let sums = [product.weights].into_iter().chain(product.up).map(sums_of).collect::<Result<Vec<_>>>()?;
        let projection = product.projection(0);
        let operand_error = projection.shape()?.operand_error(self.gpu().is_some());
        let visits = Some((&product.routes.choices, product.fan_out()?));
        self.checksum_against(projection, &sums, visits, operand_error, flag, label)
    }
}
