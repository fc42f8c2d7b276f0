//! Which parameters a model has, how each starts, and where it lies in a flat buffer.

use candle_core::Tensor;

use crate::{Result, Rng};

/// Every parameter starts on a multiple of this many elements, which is the alignment cuBLAS likes best.
pub(super) const ALIGNMENT: usize = 128;

/// A parameter's place in its [`Layout`].
#[derive(Clone, Copy)]
pub struct Parameter(pub(super) usize);

/// How a parameter starts when no file holds it.
#[derive(Clone, Copy)]
pub enum Init {
    /// Every value is this.
    Constant(f32),
    /// Normal, with this deviation.
    Normal(f32),
    /// Uniform, up to this far from zero.
    Uniform(f32),
    /// The table that this gives for the shape. It is never trained.
    Fixed(fn(&[usize]) -> Vec<f32>),
}

/// The order is that of the flat buffer: weight decay applies to a prefix of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Group {
    Decayed,
    Plain,
    Frozen,
}

/// One parameter.
pub struct Spec {
    /// Its path, such as `decoder.head.weight`.
    pub name: String,
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    init: Init,
    pub(super) group: Group,
    pub(super) offset: usize,
}

impl Spec {
    /// The number of its values.
    pub fn elem_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Depends on the seed and the name only, so one part of a model starts alike whatever the others are.
    pub fn initial_values(&self, seed: u64) -> Vec<f32> {
        let mut rng = Rng::new(seed).named("weights").named(&self.name);
        match self.init {
            Init::Constant(value) => vec![value; self.elem_count()],
            Init::Normal(deviation) => (0..self.elem_count()).map(|_| deviation * rng.normal()).collect(),
            Init::Uniform(bound) => {
                (0..self.elem_count()).map(|_| bound * (2.0 * rng.uniform() as f32 - 1.0)).collect()
            }
            Init::Fixed(table) => table(&self.shape),
        }
    }

    pub(super) fn view(&self, flat: &Tensor) -> Result<Tensor> {
        Ok(flat.narrow(0, self.offset, self.elem_count())?.reshape(&self.shape[..])?)
    }
}

/// The list of a model's parameters, which its layers add to as they are built.
#[derive(Default)]
pub struct Layout {
    pub(super) specs: Vec<Spec>,
    /// Whether the parameters being added are trained.
    pub trainable: bool,
    /// Where each group ends in its buffer.
    pub(super) ends: [usize; 3],
}

impl Layout {
    /// Biases and norms, which are the parameters with under two dimensions, get no weight decay.
    pub fn add(&mut self, name: String, shape: &[usize], init: Init) -> Parameter {
        let group = match (self.trainable && !matches!(init, Init::Fixed(_)), shape.len()) {
            (false, _) => Group::Frozen,
            (true, 0 | 1) => Group::Plain,
            (true, _) => Group::Decayed,
        };
        self.specs.push(Spec { name, shape: shape.to_vec(), init, group, offset: 0 });
        Parameter(self.specs.len() - 1)
    }

    pub(super) fn assign_offsets(&mut self) {
        let mut end = 0;
        for group in [Group::Decayed, Group::Plain, Group::Frozen] {
            if group == Group::Frozen {
                end = 0;
            }
            for spec in self.specs.iter_mut().filter(|spec| spec.group == group) {
                spec.offset = end;
                end += spec.elem_count().next_multiple_of(ALIGNMENT);
            }
            self.ends[group as usize] = end;
        }
    }

    /// The parameters, in the order in which they were added.
    pub fn specs(&self) -> &[Spec] {
        &self.specs
    }

    pub(super) fn trained(&self) -> impl Iterator<Item = &Spec> {
        self.specs.iter().filter(|spec| spec.group != Group::Frozen)
    }
}
