//! A chain of blocks and the norm that ends it.

use candle_core::Tensor;
use sconce_runtime::ops::NormSaved;
use sconce_runtime::{Precision, Result, Runtime};

use super::Stack;
use super::block::{Block, BlockSaved, Style};
use super::layers::{Norm, Stream};
use super::parameters::{Gradients, Layout, Weights};

/// What a forward pass keeps for the backward pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// Nothing: there will be none.
    Nothing,
    /// Each block's input, from which the block is run again. That trades a third more work for most of the memory.
    Inputs,
    /// Everything.
    Activations,
}

enum Kept {
    Input(Stream),
    Activations(Box<BlockSaved>),
}

pub(super) struct TransformerSaved {
    blocks: Vec<Kept>,
    norm: NormSaved,
    batch: usize,
}

pub(super) struct Transformer {
    blocks: Vec<Block>,
    pub(super) norm: Norm,
}

impl Transformer {
    pub(super) fn new(runtime: &Runtime, path: &str, layout: &mut Layout, stack: Stack, style: Style) -> Self {
        let mut block =
            |index| Block::new(|name| runtime.site(&format!("{path}.blocks.{index}.{name}")), layout, stack, style);
        let blocks = (0..stack.layers).map(&mut block).collect();
        Self { blocks, norm: Norm::new(runtime.site(&format!("{path}.norm")), layout, stack.width, stack.epsilon) }
    }

    /// From the f32 rows of `batch` sequences to normalised rows in `consumer`'s type.
    pub(super) fn forward(
        &self,
        weights: &Weights,
        x: Tensor,
        batch: usize,
        consumer: Precision,
        keep: Keep,
    ) -> Result<(Tensor, TransformerSaved)> {
        let (mut stream, mut blocks) = (Stream { sum: x, branch: None, branch_scale: None }, Vec::new());
        for block in &self.blocks {
            let (next, saved) = block.forward(weights, &stream, batch)?;
            match keep {
                Keep::Nothing => {}
                Keep::Inputs => blocks.push(Kept::Input(stream)),
                Keep::Activations => blocks.push(Kept::Activations(Box::new(saved))),
            }
            stream = next;
        }
        let (y, norm) = self.norm.forward(weights, &stream, consumer)?;
        Ok((y, TransformerSaved { blocks, norm, batch }))
    }

    /// Returns the f32 gradient of the input. Each block's activations are freed as soon as they are used.
    pub(super) fn backward(
        &self,
        weights: &Weights,
        gradients: &mut Gradients,
        gradient: &Tensor,
        saved: TransformerSaved,
    ) -> Result<Tensor> {
        let last = self.blocks.last().map(|block| &block.fc2);
        let mut slope = self.norm.backward((weights, gradients), gradient, None, &saved.norm, last)?;
        for (index, (block, kept)) in self.blocks.iter().zip(saved.blocks).enumerate().rev() {
            let activations = match kept {
                Kept::Input(stream) => block.forward(weights, &stream, saved.batch)?.1,
                Kept::Activations(activations) => *activations,
            };
            slope = block.backward(weights, gradients, slope, activations, self.blocks[..index].last())?;
            gradients.settle()?;
        }
        Ok(slope.sum)
    }
}
