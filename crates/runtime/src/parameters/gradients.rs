//! The gradients of a model's trained parameters.

use std::sync::Arc;

use candle_core::Tensor;

use super::Weights;
use super::layout::{Group, Layout, Parameter};
use crate::ops::Sink;
use crate::{Error, Result};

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
    pub fn settle(&mut self) -> Result<()> {
        let (Some(finished), Some(outlet)) = (&self.finished, &mut self.outlet) else { return Ok(()) };
        let decayed = self.layout.specs.iter().zip(finished).filter(|(spec, _)| spec.group == Group::Decayed);
        decayed.rev().take_while(|(_, finished)| **finished).last().map_or(Ok(()), |(spec, _)| outlet(spec.offset))
    }

    /// Where a layer puts the gradient of `parameter`.
    pub fn sink(&mut self, parameter: Parameter) -> Result<Sink> {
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
    pub fn sink_if_trained(&mut self, parameter: Parameter) -> Result<Option<Sink>> {
        self.views[parameter.0].is_some().then(|| self.sink(parameter)).transpose()
    }

    /// The names of the trained parameters that have got no gradient in this step.
    pub fn missing(&self) -> impl Iterator<Item = &str> {
        let specs = self.layout.specs.iter().zip(&self.written);
        specs.filter(|(spec, written)| spec.group != Group::Frozen && !**written).map(|(spec, _)| spec.name.as_str())
    }

    /// The flat buffer, or an error if a trained parameter got no gradient in this step.
    pub fn complete(&self) -> Result<&Tensor> {
        match self.missing().next() {
            Some(name) => Err(Error::failed(format!("the trainable parameter {name} got no gradient"))),
            None => Ok(&self.flat),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parameters::layout::{ALIGNMENT, Init, Spec};

    #[test]
    fn a_trainable_parameter_without_a_gradient_is_an_error() {
        let runtime = crate::Runtime::options().device("cpu".parse().unwrap()).open().unwrap();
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
        let runtime = crate::Runtime::options().device("cpu".parse().unwrap()).open().unwrap();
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
