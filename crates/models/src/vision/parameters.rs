//! Weights and gradients in flat buffers, so that one kernel updates them all.

use std::sync::Arc;

use candle_core::Tensor;
use sconce_runtime::ops::{Sink, Site};
use sconce_runtime::{Error, Precision, Result, Rng};

/// Every parameter starts on a multiple of this many elements, which is the alignment cuBLAS likes best.
const ALIGNMENT: usize = 128;

/// A parameter's place in its [`Layout`].
#[derive(Clone, Copy)]
pub(crate) struct Parameter(usize);

/// How a parameter starts when no file holds it.
#[derive(Clone, Copy)]
pub(crate) enum Init {
    Constant(f32),
    Normal(f32),
    Uniform(f32),
    /// The fixed table of a square grid, after a row of zeros for the class token.
    SinCos,
}

/// The order is that of the flat buffer: weight decay applies to a prefix of it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Group {
    Decayed,
    Plain,
    Frozen,
}

pub(crate) struct Spec {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    init: Init,
    group: Group,
    offset: usize,
}

impl Spec {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Depends on the seed and the name only, so one part of a model starts alike whatever the others are.
    pub(crate) fn initial_values(&self, seed: u64) -> Vec<f32> {
        let mut rng = Rng::new(seed).named("weights").named(&self.name);
        match self.init {
            Init::Constant(value) => vec![value; self.len()],
            Init::Normal(deviation) => (0..self.len()).map(|_| deviation * rng.normal()).collect(),
            Init::Uniform(bound) => (0..self.len()).map(|_| bound * (2.0 * rng.uniform() as f32 - 1.0)).collect(),
            Init::SinCos => super::positions::sin_cos((self.shape[0] - 1).isqrt(), self.shape[1]),
        }
    }

    fn view(&self, flat: &Tensor) -> Result<Tensor> {
        Ok(flat.narrow(0, self.offset, self.len())?.reshape(&self.shape[..])?)
    }
}

/// The list of a model's parameters, which its layers add to as they are built.
#[derive(Default)]
pub(crate) struct Layout {
    specs: Vec<Spec>,
    /// Whether the parameters being added are trained.
    pub(crate) trainable: bool,
    /// Where each group ends in its buffer.
    ends: [usize; 3],
}

impl Layout {
    /// Biases and norms, which are the parameters with one dimension, get no weight decay.
    pub(crate) fn add(&mut self, name: String, shape: &[usize], init: Init) -> Parameter {
        let group = match (self.trainable && !matches!(init, Init::SinCos), shape.len()) {
            (false, _) => Group::Frozen,
            (true, 1) => Group::Plain,
            (true, _) => Group::Decayed,
        };
        self.specs.push(Spec { name, shape: shape.to_vec(), init, group, offset: 0 });
        Parameter(self.specs.len() - 1)
    }

    fn assign_offsets(&mut self) {
        let mut end = 0;
        for group in [Group::Decayed, Group::Plain, Group::Frozen] {
            if group == Group::Frozen {
                end = 0;
            }
            for spec in self.specs.iter_mut().filter(|spec| spec.group == group) {
                spec.offset = end;
                end += spec.len().next_multiple_of(ALIGNMENT);
            }
            self.ends[group as usize] = end;
        }
    }

    pub(crate) fn specs(&self) -> &[Spec] {
        &self.specs
    }

    fn trained(&self) -> impl Iterator<Item = &Spec> {
        self.specs.iter().filter(|spec| spec.group != Group::Frozen)
    }
}

/// f32 master values, and a rounded copy if the runtime computes in a narrower type.
#[derive(Clone)]
struct Flat {
    master: Tensor,
    copy: Option<Tensor>,
}

impl Flat {
    fn new(site: &Site, master: Tensor) -> Result<Self> {
        let precision = site.runtime().precision();
        Ok(Self { copy: (precision != Precision::F32).then(|| site.cast(&master, precision)).transpose()?, master })
    }
}

/// A model's parameters on the device. Clones share their memory.
#[derive(Clone)]
pub struct Weights {
    site: Site,
    layout: Arc<Layout>,
    trained: Flat,
    frozen: Flat,
    /// Each parameter's master values and its copy.
    views: Arc<[[Tensor; 2]]>,
}

fn zeros(site: &Site, len: usize) -> Result<Tensor> {
    Ok(Tensor::zeros(len.max(1), candle_core::DType::F32, site.runtime().device())?.narrow(0, 0, len)?)
}

impl Weights {
    /// Allocates `layout` and fills it one parameter at a time, so the host never holds a whole model.
    pub(crate) fn new(site: Site, mut layout: Layout, mut values: impl FnMut(&Spec) -> Result<Tensor>) -> Result<Self> {
        layout.assign_offsets();
        let [trained, frozen] = [Group::Plain, Group::Frozen].map(|group| zeros(&site, layout.ends[group as usize]));
        let (trained, frozen) = (trained?, frozen?);
        for spec in &layout.specs {
            let target = spec.view(if spec.group == Group::Frozen { &frozen } else { &trained })?;
            site.copy(&values(spec)?.to_device(site.runtime().device())?, &target)?;
        }
        let (trained, frozen) = (Flat::new(&site, trained)?, Flat::new(&site, frozen)?);
        Self::assemble(site, Arc::new(layout), trained, frozen)
    }

    fn assemble(site: Site, layout: Arc<Layout>, trained: Flat, frozen: Flat) -> Result<Self> {
        let views = layout.specs.iter().map(|spec| {
            let flat = if spec.group == Group::Frozen { &frozen } else { &trained };
            Ok([spec.view(&flat.master)?, spec.view(flat.copy.as_ref().unwrap_or(&flat.master))?])
        });
        Ok(Self { views: views.collect::<Result<_>>()?, site, layout, trained, frozen })
    }

    /// The same frozen parameters with other trained ones, such as their moving average.
    pub(crate) fn with_trained(&self, master: Tensor) -> Result<Self> {
        Self::assemble(self.site.clone(), self.layout.clone(), Flat::new(&self.site, master)?, self.frozen.clone())
    }

    pub(crate) fn get(&self, parameter: Parameter, precision: Precision) -> &Tensor {
        &self.views[parameter.0][usize::from(precision != Precision::F32)]
    }

    /// The module that bulk operations on these weights are labelled with.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// The flat master values of the trained parameters.
    pub fn trained(&self) -> &Tensor {
        &self.trained.master
    }

    /// Their rounded copy, which whoever changes the master values must rewrite.
    pub fn trained_copy(&self) -> Option<&Tensor> {
        self.trained.copy.as_ref()
    }

    /// How many of the first trained values get weight decay.
    pub fn decayed(&self) -> usize {
        self.layout.ends[Group::Decayed as usize]
    }

    /// A new buffer of zeros laid out like [`Self::trained`].
    pub fn zeros_like_trained(&self) -> Result<Tensor> {
        zeros(&self.site, self.trained().elem_count())
    }

    /// Each trained parameter's name and its part of `flat`, a buffer laid out like [`Self::trained`] on any device.
    pub fn split(&self, flat: &Tensor) -> Result<Vec<(String, Tensor)>> {
        self.layout.trained().map(|spec| Ok((spec.name.clone(), spec.view(flat)?))).collect()
    }

    /// The flat master values of the frozen parameters.
    pub fn frozen(&self) -> &Tensor {
        &self.frozen.master
    }

    /// Each frozen parameter's name and its part of `flat`, a buffer laid out like [`Self::frozen`] on any device.
    pub fn split_frozen(&self, flat: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let frozen = self.layout.specs.iter().filter(|spec| spec.group == Group::Frozen);
        frozen.map(|spec| Ok((spec.name.clone(), spec.view(flat)?))).collect()
    }

    /// Each frozen parameter's name and values, on the host.
    pub fn frozen_on_host(&self) -> Result<Vec<(String, Tensor)>> {
        self.split_frozen(&self.site.to_host(self.frozen())?)
    }

    /// Every parameter's name and values, on the host.
    pub(crate) fn all_on_host(&self) -> Result<Vec<(String, Tensor)>> {
        Ok([self.split(&self.site.to_host(self.trained())?)?, self.frozen_on_host()?].concat())
    }

    /// The numbers of trained and of all parameters.
    pub fn counts(&self) -> (usize, usize) {
        (self.layout.trained().map(Spec::len).sum(), self.layout.specs.iter().map(Spec::len).sum())
    }
}

/// Is told, during a backward pass, the offset from which the gradients of the decayed parameters are final.
type Outlet = Box<dyn FnMut(usize) -> Result<()> + Send>;

/// The gradients of a model's trained parameters.
///
/// The first write to each in a step overwrites it and later ones add, so nothing is ever cleared.
pub struct Gradients {
    layout: Arc<Layout>,
    flat: Tensor,
    views: Vec<Option<Tensor>>,
    written: Vec<bool>,
    /// Once the step's last backward pass has begun, what it has written.
    finished: Option<Vec<bool>>,
    outlet: Option<Outlet>,
}

impl Gradients {
    /// Allocates the gradients of `weights`.
    pub fn new(weights: &Weights) -> Result<Self> {
        let (layout, flat) = (weights.layout.clone(), weights.zeros_like_trained()?);
        let views = layout.specs.iter().map(|spec| (spec.group != Group::Frozen).then(|| spec.view(&flat)).transpose());
        let (views, written) = (views.collect::<Result<_>>()?, vec![false; layout.specs.len()]);
        Ok(Self { views, written, finished: None, outlet: None, layout, flat })
    }

    /// Starts a step.
    pub fn reset(&mut self) {
        self.written.fill(false);
        self.finished = None;
    }

    /// Says that no parameter is written more than once from here on, so other ranks can be sent each as it is done.
    pub fn begin_last_pass(&mut self) {
        self.finished = Some(vec![false; self.written.len()]);
    }

    /// Sets who is told of finished gradients.
    pub fn set_outlet(&mut self, outlet: Option<Outlet>) {
        self.outlet = outlet;
    }

    /// The flat buffer, written or not, and how many of its first values belong to decayed parameters.
    pub fn buffer(&self) -> (&Tensor, usize) {
        (&self.flat, self.layout.ends[Group::Decayed as usize])
    }

    /// Says that every sink taken so far has been written. A backward pass fills the buffer from its end.
    pub(crate) fn settle(&mut self) -> Result<()> {
        let (Some(finished), Some(outlet)) = (&self.finished, &mut self.outlet) else { return Ok(()) };
        let decayed = self.layout.specs.iter().zip(finished).filter(|(spec, _)| spec.group == Group::Decayed);
        decayed.rev().take_while(|(_, finished)| **finished).last().map_or(Ok(()), |(spec, _)| outlet(spec.offset))
    }

    pub(crate) fn sink(&mut self, parameter: Parameter) -> Result<Sink> {
        let frozen =
            || Error::failed(format!("{} is frozen and takes no gradient", self.layout.specs[parameter.0].name));
        let tensor = self.views[parameter.0].clone().ok_or_else(frozen)?;
        if self.finished.as_mut().is_some_and(|finished| std::mem::replace(&mut finished[parameter.0], true)) {
            let name = &self.layout.specs[parameter.0].name;
            return Err(Error::failed(format!("{name} got two gradients in a step's last backward pass")));
        }
        Ok(Sink { tensor, accumulate: std::mem::replace(&mut self.written[parameter.0], true) })
    }

    /// For layers that a gradient passes through whether they are trained or not.
    pub(crate) fn sink_if_trained(&mut self, parameter: Parameter) -> Result<Option<Sink>> {
        self.views[parameter.0].is_some().then(|| self.sink(parameter)).transpose()
    }

    /// The flat buffer, or an error if a trained parameter got no gradient in this step.
    pub fn complete(&self) -> Result<&Tensor> {
        let missed = self
            .layout
            .specs
            .iter()
            .zip(&self.written)
            .find(|(spec, written)| spec.group != Group::Frozen && !**written);
        missed.map_or(Ok(&self.flat), |(spec, _)| {
            Err(Error::failed(format!("the trainable parameter {} got no gradient", spec.name)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trainable_parameter_without_a_gradient_is_an_error() {
        let runtime = sconce_runtime::Runtime::options().device("cpu".parse().unwrap()).open().unwrap();
        let mut layout = Layout { trainable: true, ..Layout::default() };
        let [used, forgotten] = ["used", "forgotten"].map(|name| layout.add(name.into(), &[3], Init::Constant(1.0)));
        let values = |spec: &Spec| Ok(Tensor::new(spec.initial_values(0), runtime.device())?);
        let mut gradients = Gradients::new(&Weights::new(runtime.site("weights"), layout, values).unwrap()).unwrap();

        assert!(!gradients.sink(used).unwrap().accumulate && gradients.sink(used).unwrap().accumulate);
        assert!(gradients.complete().unwrap_err().to_string().contains("forgotten got no gradient"));
        gradients.sink(forgotten).unwrap();
        assert!(gradients.complete().is_ok());
    }

    #[test]
    fn only_the_finished_end_of_the_buffer_is_handed_on_and_only_in_the_last_pass() {
        let runtime = sconce_runtime::Runtime::options().device("cpu".parse().unwrap()).open().unwrap();
        let mut layout = Layout { trainable: true, ..Layout::default() };
        let [a, b, c] = ["a", "b", "c"].map(|name| layout.add(name.into(), &[2, 2], Init::Constant(1.0)));
        let values = |spec: &Spec| Ok(Tensor::new(spec.initial_values(0), runtime.device())?);
        let mut gradients = Gradients::new(&Weights::new(runtime.site("weights"), layout, values).unwrap()).unwrap();
        let (sender, offsets) = std::sync::mpsc::channel();
        gradients.set_outlet(Some(Box::new(move |offset| sender.send(offset).map_err(Error::failed))));
        let write = |gradients: &mut Gradients, parameter| {
            gradients.sink(parameter).and_then(|_| gradients.settle()).map(|()| offsets.try_recv().ok())
        };

        assert_eq!(write(&mut gradients, c).unwrap(), None);
        gradients.begin_last_pass();
        let told = [b, c, a].map(|parameter| write(&mut gradients, parameter).unwrap());
        assert_eq!(told, [None, Some(ALIGNMENT), Some(0)]);
        assert!(write(&mut gradients, c).unwrap_err().to_string().contains("two gradients"));
    }
}
