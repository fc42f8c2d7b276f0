//! A chain of blocks and the norm that ends it.

use candle_core::Tensor;
use sconce_runtime::ops::{Arithmetic, NormSaved};
use sconce_runtime::{Error, Precision, Result, Runtime};

use super::Stack;
use super::block::{Block, BlockSaved, Sequences, Style};
use super::layers::{Norm, Stream, StreamGradient};
use sconce_runtime::parameters::{Gradients, Layout, Weights};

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

impl Kept {
    fn activations(self, block: &Block, weights: &Weights, sequences: &Sequences) -> Result<BlockSaved> {
        match self {
            Self::Input(stream) => Ok(block.forward(weights, &stream, sequences)?.1),
            Self::Activations(activations) => Ok(*activations),
        }
    }
}

pub(super) struct TransformerSaved {
    blocks: Vec<Kept>,
    norm: NormSaved,
    sequences: Sequences,
    /// The f32 stream after some blocks, by their depth.
    taps: Vec<(usize, Tensor)>,
}

impl TransformerSaved {
    /// The f32 stream after block `depth`, which was tapped.
    pub(super) fn tap(&self, depth: usize) -> Result<&Tensor> {
        let found = self.taps.iter().find(|(at, _)| *at == depth);
        found.map(|(_, stream)| stream).ok_or_else(|| Error::failed("a block's output was not kept"))
    }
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

    /// From the f32 rows of some `sequences` to normalised rows in `consumer`'s type.
    pub(super) fn forward(
        &self,
        weights: &Weights,
        x: Tensor,
        sequences: Sequences,
        consumer: Precision,
        keep: Keep,
    ) -> Result<(Tensor, TransformerSaved)> {
        self.forward_with_taps(weights, x, sequences, consumer, keep, &[])
    }

    /// Like [`Self::forward`], and keeps the stream after the blocks in `depths`.
    pub(super) fn forward_with_taps(
        &self,
        weights: &Weights,
        x: Tensor,
        sequences: Sequences,
        consumer: Precision,
        keep: Keep,
        depths: &[usize],
    ) -> Result<(Tensor, TransformerSaved)> {
        let mut stream = Stream { sum: x, branch: None, branch_scale: None };
        let mut blocks = Vec::new();
        let mut taps = Vec::new();
        // A block's last branch joins the stream in the next norm, so that is where its output is found.
        let mut tap_before = |index: usize, sum: &Tensor| {
            if index > 0 && depths.contains(&(index - 1)) {
                taps.push((index - 1, sum.clone()));
            }
        };
        for (index, block) in self.blocks.iter().enumerate() {
            let (next, saved) = block.forward(weights, &stream, &sequences)?;
            tap_before(index, saved.input());
            match keep {
                Keep::Nothing => {}
                Keep::Inputs => blocks.push(Kept::Input(stream)),
                Keep::Activations => blocks.push(Kept::Activations(Box::new(saved))),
            }
            stream = next;
        }
        let (y, norm) = self.norm.forward(weights, &stream, consumer)?;
        tap_before(self.blocks.len(), &norm.stream);
        Ok((y, TransformerSaved { blocks, norm, sequences, taps }))
    }

    /// The f32 mean of the outputs of the blocks in `depths`, each after the final norm, and the deepest of them.
    pub(super) fn mean_of_blocks(
        &self,
        weights: &Weights,
        x: Tensor,
        sequences: &Sequences,
        depths: &[usize],
    ) -> Result<[Tensor; 2]> {
        let site = weights.site();
        let mut stream = Stream { sum: x, branch: None, branch_scale: None };
        let mut found: Option<[Tensor; 2]> = None;
        let needed = depths.iter().max().map_or(0, |deepest| deepest + 1);
        for (depth, block) in self.blocks.iter().enumerate().take(needed) {
            (stream, _) = block.forward(weights, &stream, sequences)?;
            if depths.contains(&depth) {
                let (normed, _) = self.norm.forward(weights, &stream, Precision::F32)?;
                let sum = match found {
                    Some([sum, _]) => site.combine(&sum, Arithmetic::Add, &normed)?,
                    None => normed.clone(),
                };
                found = Some([sum, normed]);
            }
        }
        let [sum, deepest] = found.ok_or_else(|| Error::failed("no block is used"))?;
        Ok([site.combine_with_number(&sum, Arithmetic::Divide, depths.len() as f64)?, deepest])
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
        let mut grad = self.norm.backward((weights, gradients), gradient, None, &saved.norm, last)?;
        for (index, (block, kept)) in self.blocks.iter().zip(saved.blocks).enumerate().rev() {
            let activations = kept.activations(block, weights, &saved.sequences)?;
            grad = block.backward(weights, gradients, grad, activations, self.blocks[..index].last())?;
            gradients.settle()?;
        }
        Ok(grad.sum)
    }

    /// The f32 gradient of a frozen transformer's input, from those of its `taps` at some depths.
    ///
    /// `add` turns a tap's gradient into the stream's, and adds it to any that has come down from above.
    pub(super) fn backward_from_taps(
        &self,
        weights: &Weights,
        saved: TransformerSaved,
        taps: &[(usize, Tensor)],
        add: impl Fn(&Tensor, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut frozen = Gradients::new(weights)?;
        let mut grad: Option<StreamGradient> = None;
        for (depth, (block, kept)) in self.blocks.iter().zip(saved.blocks).enumerate().rev() {
            for (_, tap) in taps.iter().filter(|(at, _)| *at == depth) {
                let sum = add(tap, grad.as_ref().map(|grad| &grad.sum))?;
                grad = Some(StreamGradient { branch: block.fc2.site().cast(&sum, block.fc2.precision())?, sum });
            }
            if let Some(after) = grad {
                let activations = kept.activations(block, weights, &saved.sequences)?;
                grad = Some(block.backward(weights, &mut frozen, after, activations, self.blocks[..depth].last())?);
            }
        }
        grad.map(|grad| grad.sum).ok_or_else(|| Error::failed("no tap has a gradient"))
    }
}
