//! A model's parameters on the device.

use std::sync::Arc;

use candle_core::Tensor;

use super::layout::{Group, Layout, Parameter, Spec};
use crate::ops::Site;
use crate::{Precision, Result};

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
    pub(super) layout: Arc<Layout>,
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
    pub fn new(site: Site, layout: Layout, values: impl FnMut(&Spec) -> Result<Tensor>) -> Result<Self> {
        let masters = Self::without_copies(site.clone(), layout, values)?;
        let trained = Flat::new(&site, masters.trained.master)?;
        let frozen = Flat::new(&site, masters.frozen.master)?;
        Self::assemble(site, masters.layout, trained, frozen)
    }

    /// Like [`Self::new`], for layers that round their own weights.
    pub fn without_copies(
        site: Site,
        mut layout: Layout,
        mut values: impl FnMut(&Spec) -> Result<Tensor>,
    ) -> Result<Self> {
        layout.assign_offsets();
        let trained = zeros(&site, layout.ends[Group::Plain as usize])?;
        let frozen = zeros(&site, layout.ends[Group::Frozen as usize])?;
        for spec in &layout.specs {
            let target = spec.view(if spec.group == Group::Frozen { &frozen } else { &trained })?;
            site.copy(&values(spec)?.to_device(site.runtime().device())?, &target)?;
        }
        let [trained, frozen] = [trained, frozen].map(|master| Flat { master, copy: None });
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
    pub fn with_trained(&self, master: Tensor) -> Result<Self> {
        Self::assemble(self.site.clone(), self.layout.clone(), Flat::new(&self.site, master)?, self.frozen.clone())
    }

    /// The same weights, with the trained ones in memory of their own.
    pub fn detached(&self) -> Result<Self> {
        let master = self.zeros_like_trained()?;
        self.site.copy(self.trained(), &master)?;
        self.with_trained(master)
    }

    /// The master values of `parameter`, or for a narrower `precision` their rounded copy.
    pub fn get(&self, parameter: Parameter, precision: Precision) -> &Tensor {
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
    pub fn all_on_host(&self) -> Result<Vec<(String, Tensor)>> {
        Ok([self.split(&self.site.to_host(self.trained())?)?, self.frozen_on_host()?].concat())
    }

    /// The numbers of trained and of all parameters.
    pub fn counts(&self) -> (usize, usize) {
        (self.layout.trained().map(Spec::elem_count).sum(), self.layout.specs.iter().map(Spec::elem_count).sum())
    }
}
