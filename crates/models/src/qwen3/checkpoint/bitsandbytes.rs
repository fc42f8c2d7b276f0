//! Layers that bitsandbytes has quantised. Each layer's own keys say if and how it is.

use sconce_runtime::Result;
use sconce_runtime::ops::{Format, Matrix};
use sconce_runtime::weights::StoredType;
use serde::Deserialize;

use super::tensors::Tensors;

/// The values that share a scale in our kernels. Larger blocks repeat theirs.
const BLOCK: usize = 64;
const STATE: [&str; 8] = [
    "SCB",
    "weight_format",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    "weight.quant_state.bitsandbytes__nf4",
    "weight.quant_state.bitsandbytes__fp4",
];

#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: [usize; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// The layer `module`, or `None` if it is not quantised.
pub(super) fn matrix(file: &Tensors, module: &str, shape: [usize; 2]) -> Result<Option<Matrix>> {
    let state = |format| format!("{module}.weight.quant_state.bitsandbytes__{format}");
    let matrix = match [Format::Nf4, Format::Fp4].into_iter().find(|format| file.has(&state(*format))) {
        Some(format) => four_bits(file, module, shape, format, &file.bytes(&state(format))?),
        None if file.has(&format!("{module}.SCB")) => int8(file, module, shape),
        None => return Ok(None),
    };
    matrix.map(Some).map_err(|error| error.within(module))
}

/// The tensors besides its weight that the layer `module` has if it is quantised.
pub(super) fn state_tensors(module: &str) -> Vec<String> {
    STATE.iter().map(|key| format!("{module}.{key}")).collect()
}

fn int8(file: &Tensors, module: &str, shape: [usize; 2]) -> Result<Matrix> {
    let (name, layout) = (format!("{module}.weight"), file.bytes(&format!("{module}.weight_format")));
    if file.shaped(&name, &shape)?.dtype != StoredType::I8 || layout.is_ok_and(|layout| *layout != [0]) {
        return Err(file.error("only int8 weights whose weight_format is `row` are supported"));
    }
    let scales = file.floats(&format!("{module}.SCB"))?.into_iter().map(|largest| largest / 127.0).collect();
    Matrix::new(Format::Int8, shape, file.mapped(&name)?, scales)
}

fn four_bits(file: &Tensors, module: &str, shape: [usize; 2], format: Format, state: &[u8]) -> Result<Matrix> {
    let refuse = |cause: String| file.error(cause);
    let state: State = serde_json::from_slice(state).map_err(|cause| refuse(format!("its quant_state: {cause}")))?;
    let numbers = |key: &str| file.floats(&format!("{module}.weight.{key}"));
    if state.shape != shape {
        return Err(refuse(format!("its shape is {:?}, and the model's config asks for {shape:?}", state.shape)));
    } else if state.blocksize == 0 || !state.blocksize.is_multiple_of(BLOCK) {
        return Err(refuse(format!("blocksize = {} is not supported: use a multiple of {BLOCK}", state.blocksize)));
    } else if numbers("quant_map")? != format.table() {
        return Err(refuse(format!("its quant_map is not that of {format}")));
    }

    let mut scales = numbers("absmax")?;
    if let Some(outer_block) = state.nested_blocksize {
        let (table, outer) = (numbers("nested_quant_map")?, numbers("nested_absmax")?);
        let unpack = |(block, &code): (usize, &f32)| {
            Some(table.get(code as usize)? * outer.get(block.checked_div(outer_block)?)? + state.nested_offset?)
        };
        let unpacked: Option<Vec<f32>> = scales.iter().enumerate().map(unpack).collect();
        scales = unpacked.ok_or_else(|| refuse("its double quantisation is incomplete".into()))?;
    }
    let repeated = scales.into_iter().flat_map(|scale| std::iter::repeat_n(scale, state.blocksize / BLOCK));
    let codes = file.mapped(&format!("{module}.weight"))?;
    let blocks = (2 * (*codes).as_ref().len()).div_ceil(BLOCK);
    Matrix::new(format, shape, codes, repeated.take(blocks).collect())
}
