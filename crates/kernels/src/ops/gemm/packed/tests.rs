//! Every kernel against f64: those that this processor has, and the others by emulation.

use std::marker::PhantomData;

use candle_core::{DType, Device, Tensor};

use super::amx::Tiles;
use super::*;
use crate::Rng;
use crate::cpu::lanes::{Lanes, Portable};

/// What both `vdpbf16ps` and `tdpbf16ps` do to one lane.
fn add_pair(a: f32, b: f32, sum: f32) -> f32 {
    let halves = |word: f32| [word.to_bits() << 16, word.to_bits() & 0xffff_0000].map(f32::from_bits);
    let ([a_low, a_high], [b_low, b_high]) = (halves(a), halves(b));
    sum + a_high * b_high + a_low * b_low
}

struct EmulatedTiles([[Line; LINE]; 8]);

impl Tiles for EmulatedTiles {
    const LEVEL: Simd = Simd::Avx2;

    unsafe fn configure() -> Self {
        Self([[Line([f32::NAN; LINE]); LINE]; 8])
    }

    fn zero<const TILE: usize>(&mut self) {
        self.0[TILE] = Default::default();
    }

    unsafe fn load<const TILE: usize>(&mut self, first: *const Line, pitch: usize) {
        // SAFETY: the caller's promise.
        self.0[TILE] = std::array::from_fn(|row| unsafe { *first.add(row * pitch) });
    }

    unsafe fn store<const TILE: usize>(&mut self, first: *mut Line, pitch: usize) {
        for (row, line) in self.0[TILE].into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { *first.add(row * pitch) = line };
        }
    }

    fn add_product<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let (a, b) = (self.0[A], self.0[B]);
        for (Line(sums), Line(a)) in self.0[SUMS].iter_mut().zip(a) {
            for (a, Line(b)) in a.into_iter().zip(b) {
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum = add_pair(a, b, *sum));
            }
        }
    }
}

/// The sizes and the loop of the AVX-512 kernel `K`, on plain arrays.
struct Emulated<K>(PhantomData<K>);

impl<K: Kernel> Kernel for Emulated<K> {
    type Value = K::Value;
    const LEVEL: Simd = Simd::Avx2;
    const ROWS: usize = K::ROWS;
    const LINES: usize = K::LINES;
    const DEPTH: usize = K::DEPTH;
    const TASK_ROWS: usize = K::TASK_ROWS;

    unsafe fn start() -> Self {
        Self(PhantomData)
    }

    unsafe fn multiply(&mut self, tile: *const Line, panel: *const Line, words: usize, sums: &mut [Line]) {
        let add = |a: Portable, b: Portable, sum: Portable| {
            if K::Value::PER_WORD == 1 {
                return a.mul_add(b, sum);
            }
            let [a, b, sum] = [a, b, sum].map(Portable::to_array);
            Portable::load(&std::array::from_fn(|lane| add_pair(a[lane], b[lane], sum[lane])))
        };
        assert_eq!([K::ROWS, K::LINES], [12, 2]);
        // SAFETY: the caller's promise.
        unsafe { registers::multiply::<Self, _, 12, 2>(tile, panel, words, sums, add) }
    }
}

/// `values`, which are `[rows, columns]`, stored in either order with NaN after each stored row.
fn stored<T: Copy>(values: &[T], [rows, columns]: [usize; 2], transposed: bool, nan: T) -> (Vec<T>, [usize; 2]) {
    let strides = if transposed { [1, rows + 3] } else { [columns + 3, 1] };
    let mut stored = vec![nan; (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1];
    for (index, value) in values.iter().enumerate() {
        stored[index / columns * strides[0] + index % columns * strides[1]] = *value;
    }
    (stored, strides)
}

/// The sizes span several tasks, blocks and depths, with a tail in each.
fn matches_f64<K: Kernel>(narrow: fn(f32) -> K::Value)
where
    K::Value: Into<f64>,
{
    let mut rng = Rng::new(0);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
    for dims @ [m, n, k] in [[1, 1, 1], [16, 16, 2], [437, 35, 37], [17, 1043, 19], [19, 21, 4133]] {
        let [a, b] = [m * k, k * n].map(|len| (0..len).map(|_| narrow(rng.normal())).collect::<Vec<_>>());
        let sum =
            |row: usize, column: usize| (0..k).map(|term| a[row * k + term].into() * b[term * n + column].into()).sum();
        let sums: Vec<f64> = (0..m * n).map(|index| sum(index / n, index % n)).collect();
        let before: Vec<f32> = (0..m * (n + 5)).map(|_| bf16::from_f32(rng.normal()).to_f32()).collect();

        let endings = [(DType::F32, "nothing"), (DType::F32, "c"), (DType::BF16, "bias"), (DType::BF16, "c")];
        let layouts = [[false, false], [false, true], [true, false], [true, true]];
        for ((dtype, addend), layout) in endings.into_iter().flat_map(|ending| layouts.map(|layout| (ending, layout))) {
            let (a, a_strides) = stored(&a, [m, k], layout[0], narrow(f32::NAN));
            let (b, b_strides) = stored(&b, [k, n], layout[1], narrow(f32::NAN));
            let (a, b) = (Matrix { values: &a, strides: a_strides }, Matrix { values: &b, strides: b_strides });
            let multiply = |parallel| {
                let [c, bias] = [&before[..], &before[..n]]
                    .map(|values| Tensor::new(values, &Device::Cpu).unwrap().to_dtype(dtype).unwrap());
                let bias = if addend == "bias" { Buffer::of(&bias).unwrap() } else { Buffer::ABSENT };
                let product = Product { simd: K::LEVEL, dims, alpha: 0.5, accumulate: addend == "c", parallel };
                let output = Output::new(Buffer::of(&c).unwrap(), n + 5, bias, product.accumulate);
                // SAFETY: each test has found its kernel's instructions.
                pool.install(|| unsafe { run::<K>(product, a, b, output) });
                c.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap()
            };
            let c = multiply(true);
            assert_eq!(c, multiply(false));
            for (index, got) in c.into_iter().enumerate() {
                let (row, column) = (index / (n + 5), index % (n + 5));
                let expected = match addend {
                    _ if column >= n => f64::from(before[index]),
                    "c" => 0.5 * sums[row * n + column] + f64::from(before[index]),
                    "bias" => 0.5 * sums[row * n + column] + f64::from(before[column]),
                    _ => 0.5 * sums[row * n + column],
                };
                let one_rounding = if dtype == DType::BF16 { expected.abs() / 256.0 } else { 0.0 };
                let is_right = (f64::from(got) - expected).abs() <= 1e-4 + one_rounding;
                assert!(is_right, "{dims:?} {layout:?} in {dtype:?} plus {addend}: [{index}] is {got}, not {expected}");
            }
        }
    }
}

#[test]
fn this_processors_kernels_match_f64_in_every_layout() {
    if Simd::detect() >= Simd::Avx2 {
        matches_f64::<Avx2F32>(|value| value);
    }
    if Simd::detect() == Simd::Avx512 {
        matches_f64::<Avx512F32>(|value| value);
    }
    if bf16_routes().contains(&Route::Avx512Bf16) {
        matches_f64::<Avx512Bf16>(bf16::from_f32);
    }
    if bf16_routes().contains(&Route::Amx) {
        matches_f64::<Amx<TileRegisters>>(bf16::from_f32);
    }
}

#[test]
fn emulated_kernels_match_f64_in_every_layout() {
    if Simd::detect() >= Simd::Avx2 {
        matches_f64::<Emulated<Avx512F32>>(|value| value);
        matches_f64::<Emulated<Avx512Bf16>>(bf16::from_f32);
        matches_f64::<Amx<EmulatedTiles>>(bf16::from_f32);
    }
}
