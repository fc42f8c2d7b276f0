//! The routes in order of preference, and which of them have passed a probe at which shapes.

use std::collections::HashMap;
use std::sync::Mutex;

use sconce_kernels::Backend;
use sconce_kernels::ops::gemm::GemmShape;

use crate::probe::{Job, Prober};
use crate::sync::lock;
use crate::{Error, Precision, Result, Route};

/// Which dimensions of a product, as `[m, n, k]`, depend on the batch or the sequence and not on the weights.
pub(crate) type Varying = [bool; 3];

/// No operand of a probe is larger than this.
const MAX_PROBE_ELEMENTS: usize = 1 << 27;

pub(crate) struct Ladder {
    backend: Backend,
    /// The route that the user put at the top.
    first: Option<Route>,
    on_gpu: bool,
    /// Routes that failed the start-up probe at every size. They were reported then.
    condemned: Vec<(Route, Precision)>,
    /// Whether some start-up case failed, so that probes on the CPU should not shorten inner dimensions.
    pub(crate) suspicious: bool,
    verdicts: Mutex<HashMap<Job, Result<(), String>>>,
}

impl Ladder {
    pub(crate) fn new(backend: &Backend, first: Option<Route>) -> Result<Self> {
        if let Some(first) = first {
            // bf16 has every route.
            let all = backend.routes(Precision::Bf16);
            if !all.contains(&first) {
                let known = all.iter().map(Route::to_string).collect::<Vec<_>>().join(", ");
                return Err(Error::input(format!("this device has no route {first}: it has {known}")));
            }
        }
        Ok(Self {
            backend: backend.clone(),
            first,
            on_gpu: backend.gpu().is_some(),
            condemned: Vec::new(),
            suspicious: false,
            verdicts: Mutex::default(),
        })
    }

    /// The routes still worth trying in `precision`, best first.
    pub(crate) fn routes(&self, precision: Precision) -> impl Iterator<Item = Route> {
        let host = (self.on_gpu && precision == Precision::F32).then_some(Route::Host);
        let condemned = move |route: &Route| self.condemned.contains(&(*route, precision));
        let routes = self.backend.routes(precision);
        let first = self.first.filter(|first| routes.contains(first));
        let others = routes.iter().copied().filter(move |route| Some(*route) != first);
        first.into_iter().chain(others).chain(host).filter(move |route| !condemned(route))
    }

    pub(crate) fn condemn(&mut self, route: Route, precision: Precision) {
        self.condemned.push((route, precision));
    }

    /// Runs `job` unless a job of the same `class` has been run.
    pub(crate) fn verdict(&self, prober: &Prober, class: Job, job: &Job) -> Result<Result<(), String>> {
        if let Some(verdict) = lock(&self.verdicts).get(&class) {
            return Ok(verdict.clone());
        }
        let verdict = prober.run(job)?.map(drop);
        lock(&self.verdicts).insert(class, verdict.clone());
        Ok(verdict)
    }

    /// Shapes that a library treats alike. Weight dimensions are exact, and the others go by size and alignment.
    pub(crate) fn class(&self, shape: GemmShape, varying: Varying) -> GemmShape {
        let bucket = |size: usize, varies: bool| {
            if varies { 2 * size.next_power_of_two() + usize::from(size.is_multiple_of(8)) } else { size }
        };
        let (m, n, k) = (bucket(shape.m, varying[0]), bucket(shape.n, varying[1]), bucket(shape.k, varying[2]));
        GemmShape {
            batch: shape.batch.map(|size| size.min(2)),
            m,
            n,
            k,
            padding: shape.padding.map(|padding| padding % 8),
            ..shape
        }
    }

    /// The shape to probe for `shape`: itself if that is affordable, and otherwise smaller with the same tails.
    pub(crate) fn representative(&self, shape: GemmShape) -> GemmShape {
        let shorten = |size: usize, limit: usize| if size > limit + 64 { limit + size % 64 } else { size };
        let mut dims = [shape.m, shape.n, shape.k];
        if !self.on_gpu {
            // The CPU's kernels work in blocks smaller than these, whatever the size.
            let [m, n, k] =
                [0, 1, 2].map(|axis| shorten(dims[axis], [64, 64, if self.suspicious { 1 << 16 } else { 1024 }][axis]));
            return GemmShape { batch: shape.batch.map(|size| size.min(2)), m, n, k, ..shape };
        }
        let largest_operand = |[m, n, k]: [usize; 3]| (m * k).max(k * n).max(m * n);
        dims[2] = shorten(dims[2], 1 << 16);
        while largest_operand(dims) > MAX_PROBE_ELEMENTS {
            let longest = (0..3).max_by_key(|axis| dims[*axis]).unwrap_or(0);
            dims[longest] = shorten(dims[longest], dims[longest] / 128 * 64);
        }
        let inner = shape.batch[1].min(2);
        let outer = shape.batch[0].min(MAX_PROBE_ELEMENTS / largest_operand(dims) / inner).max(1);
        GemmShape { batch: [outer, inner], m: dims[0], n: dims[1], k: dims[2], ..shape }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Simd;

    #[test]
    fn probes_keep_the_tails_and_bound_their_memory() {
        let mut ladder = Ladder::new(&Backend::cpu(Simd::Baseline), None).unwrap();
        let huge = GemmShape::plain(1_000_003, 151_936, 2_560, Precision::Bf16);
        for on_gpu in [false, true] {
            ladder.on_gpu = on_gpu;
            let probe = ladder.representative(huge);
            assert_eq!([probe.m % 64, probe.n % 64, probe.k % 64], [3, 0, 0]);
            assert!(probe.m * probe.n <= MAX_PROBE_ELEMENTS);
        }
        let real = GemmShape::plain(16_448, 4_096, 1_152, Precision::Bf16);
        assert_eq!(ladder.representative(real), real);
    }

    #[test]
    fn classes_split_at_powers_of_two_and_at_any_weight_size() {
        let ladder = Ladder::new(&Backend::cpu(Simd::Baseline), None).unwrap();
        let class = |m, k| ladder.class(GemmShape::plain(m, 64, k, Precision::F16), [true, false, false]);
        assert_eq!(class(9, 100), class(15, 100));
        assert_ne!(class(7, 100), class(9, 100));
        assert_ne!(class(9, 100), class(9, 101));
    }
}
