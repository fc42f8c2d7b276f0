//! Layers in block FP8: E4M3 weights, and a factor for each block of rows and columns.

use sconce_runtime::ops::{Format, Matrix};
use sconce_runtime::weights::StoredType;
use sconce_runtime::{Error, Result};

use super::Unread;
use super::tensors::Tensors;
use crate::qwen3::config::FP8_COLUMNS;

/// The tensors besides its weight that the layer `module` has if it is quantised.
pub(super) fn state_tensors(file: &Tensors, module: &str) -> Vec<String> {
    let is_fp8 = file.info(&format!("{module}.weight")).is_some_and(|info| info.dtype == StoredType::F8E4M3);
    Vec::from_iter(is_fp8.then(|| format!("{module}.weight_scale_inv")))
}

/// The layer `module`, or `None` if it is not quantised.
pub(super) fn matrix(file: &Tensors, module: &str, shape: [usize; 2], block: [usize; 2]) -> Result<Option<Unread>> {
    let name = format!("{module}.weight");
    if file.shaped(&name, &shape)?.dtype != StoredType::F8E4M3 {
        return Ok(None);
    }
    let ([rows, columns], [height, width]) = (shape, block);
    let (scales_name, blocks_across) = (format!("{name}_scale_inv"), columns.div_ceil(width));
    // As a matrix, so that factors of another type than a float are refused.
    file.matrix(&scales_name, &[rows.div_ceil(height), blocks_across])?;
    let (factors, codes, path) = (file.floats(&scales_name)?, file.mapped(&name)?, file.file.path().to_owned());
    Format::Fp8.check_columns(columns).map_err(|error| error.within(module))?;

    let read = move || {
        // Kernels would take that code for a number.
        if (*codes).as_ref().iter().fold(0, |most, code| most.max(code & 0x7f)) == 0x7f {
            return Err(Error::reading(&path, format!("{name} holds NaN")).advise("Download or quantise it again"));
        }
        let mut scales = Vec::new();
        for row in 0..rows {
            let factors = &factors[row / height * blocks_across..];
            scales.extend((0..columns).step_by(FP8_COLUMNS).map(|column| factors[column / width]));
        }
        Matrix::new(Format::Fp8, shape, codes.clone(), scales)
    };
    Ok(Some(Unread::new(Format::Fp8, shape, read)))
}
