//! A model's trainable tensors, with first values that follow from a seed.

use std::fmt;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use crate::sync::lock;
use crate::weights::WeightFile;
use crate::{Error, Result, Rng, Runtime, glob};

/// A `VarMap` on a runtime. Clones share their variables.
///
/// candle cannot seed its generator on the CPU. Here a variable's first values depend on the seed and its name alone, so
/// they are the same on every run, device and rank.
#[derive(Clone)]
pub struct Variables {
    runtime: Runtime,
    map: VarMap,
    seed: u64,
    frozen: Arc<Mutex<Vec<String>>>,
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.named()).finish()
    }
}

impl Variables {
    /// No variables yet. Layers add theirs as they are built.
    pub fn new(runtime: &Runtime, seed: u64) -> Self {
        Self::from_var_map(runtime, VarMap::new(), seed)
    }

    /// Shares the variables of `map`, which must be on the runtime's device. `seed` is for those that are added.
    pub fn from_var_map(runtime: &Runtime, map: VarMap, seed: u64) -> Self {
        Self { runtime: runtime.clone(), map, seed, frozen: Arc::default() }
    }

    /// The builder to make layers with, guarded or not.
    pub fn builder(&self) -> VarBuilder<'static> {
        let seeded = VarBuilder::from_backend(Box::new(self.clone()), DType::F32, self.runtime.device().clone());
        super::bind(&self.runtime, seeded)
    }

    /// The runtime that they are on.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// candle's view of them, for its optimisers and its `save`.
    pub fn var_map(&self) -> &VarMap {
        &self.map
    }

    /// Each variable with its name, in the order of the names.
    pub fn named(&self) -> Vec<(String, Var)> {
        let mut named: Vec<_> = lock(self.map.data()).clone().into_iter().collect();
        named.sort_by(|a, b| a.0.cmp(&b.0));
        named
    }

    /// Declares that the variables that match `glob`, and those inside the modules that do, are not trained. They are
    /// still saved. Call it once the model is built: a glob that matches nothing is an error.
    pub fn freeze(&self, glob: &str) -> Result<()> {
        if !lock(self.map.data()).keys().any(|name| glob::covers(glob, name)) {
            return Err(Error::input(format!("`{glob}` matches no variable, so it freezes nothing")));
        }
        lock(&self.frozen).push(glob.into());
        Ok(())
    }

    /// Whether [`Self::freeze`] covers the variable `name`.
    pub fn is_frozen(&self, name: &str) -> bool {
        lock(&self.frozen).iter().any(|glob| glob::covers(glob, name))
    }

    /// Sets every variable from the tensor of its name in `file`, or changes nothing. Other tensors are named in a notice.
    pub fn load(&self, file: &WeightFile) -> Result<()> {
        let named = self.named();
        let mut values = Vec::new();
        for (name, variable) in &named {
            let stored = file.load(name, &Device::Cpu)?;
            if stored.dims() != variable.dims() {
                let problem = format!("{name} has shape {:?}, not {:?}", stored.dims(), variable.dims());
                return Err(Error::reading(file.path(), problem));
            }
            values.push(stored);
        }
        for ((_, variable), stored) in named.iter().zip(values) {
            variable.set(&stored.to_dtype(variable.dtype())?.to_device(variable.device())?)?;
        }
        let unused: Vec<_> = file.tensors().iter().filter(|tensor| !self.contains_tensor(&tensor.name)).collect();
        if let Some(first) = unused.first() {
            let (count, path) = (unused.len(), file.path().display());
            self.runtime
                .notify(format!("the model has no variable for {count} tensors of {path}, such as {}", first.name));
        }
        Ok(())
    }
}

fn draw(init: Init, shape: &Shape, rng: &mut Rng) -> f32 {
    let value = match init {
        Init::Const(value) => value,
        Init::Randn { mean, stdev } => mean + stdev * f64::from(rng.normal()),
        Init::Uniform { lo, up } => lo + (up - lo) * rng.uniform(),
        Init::Kaiming { dist, fan, non_linearity } => {
            let deviation = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => deviation * f64::from(rng.normal()),
                NormalOrUniform::Uniform => 3f64.sqrt() * deviation * (2.0 * rng.uniform() - 1.0),
            }
        }
    };
    value as f32
}

impl SimpleBackend for Variables {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        if !self.contains_tensor(name) {
            let mut rng = Rng::new(self.seed).named("weights").named(name);
            let values = (0..shape.elem_count()).map(|_| draw(init, &shape, &mut rng)).collect();
            let first = Tensor::from_vec(values, &shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)?;
            lock(self.map.data()).entry(name.into()).or_insert(Var::from_tensor(&first)?);
        }
        self.map.get(shape, name, init, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.map.get_unchecked(name, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.map.contains_tensor(name)
    }
}
