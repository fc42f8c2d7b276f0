//! Layers that AWQ or GPTQ has quantised. A weight is `scale * (code - zero)`, where a row has a scale and a zero for
//! each group of columns. Both keep the matrix transposed, with several codes in a 32-bit word.

use std::path::PathBuf;
use std::sync::Arc;

use half::{bf16, f16};
use rayon::prelude::*;
use sconce_runtime::ops::{Bytes, Format, Matrix};
use sconce_runtime::weights::StoredType;
use sconce_runtime::{Error, Result};

use super::Unread;
use super::tensors::Tensors;
use crate::qwen3::config::Packing;

/// Where AWQ has each of eight neighbouring rows in a word.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The rows in one task. The file has a column's codes for them side by side.
const GRAIN: usize = 128;
const UNPACKED: &str = "some layers' columns are reordered (desc_act) or in narrow groups, so they are unpacked to 16 bits \
    while loading, and take that much memory";

/// The tensors that the layer `module` has if it is quantised. AutoGPTQ gave every layer a bias of zeros.
pub(super) fn state_tensors(file: &Tensors, module: &str) -> Vec<String> {
    let is_idle = file.floats(&format!("{module}.bias")).is_ok_and(|bias| bias.iter().all(|value| *value == 0.0));
    let keys = ["qweight", "qzeros", "scales", "g_idx"].into_iter().chain(is_idle.then_some("bias"));
    keys.map(|key| format!("{module}.{key}")).collect()
}

struct Layer {
    packing: Packing,
    bits: usize,
    rows: usize,
    codes: Bytes,
    zeros: Bytes,
    scales: Bytes,
    scale_type: StoredType,
    /// Each column's group.
    groups: Vec<u32>,
    /// For errors.
    path: PathBuf,
    module: String,
}

/// The layer `module`, or `None` if it is not quantised.
pub(super) fn matrix(file: &Tensors, module: &str, shape: [usize; 2], packing: Packing) -> Result<Option<Unread>> {
    if !file.has(&format!("{module}.qweight")) {
        return Ok(None);
    }
    let layer = Layer::open(file, module, shape, packing)?;
    let format = layer.format();
    let mut unread = Unread::new(format, shape, move || {
        let bytes = if format.precision().is_some() { layer.unpacked(format) } else { layer.in_blocks(format)? };
        Matrix::new(format, shape, Arc::new(bytes), Vec::new())
    });
    unread.notice = format.precision().map(|_| UNPACKED);
    Ok(Some(unread))
}

impl Layer {
    /// The shapes decide the bits and the groups, which GPTQModel lets differ between layers.
    fn open(file: &Tensors, module: &str, [rows, columns]: [usize; 2], packing: Packing) -> Result<Self> {
        let [codes, zeros, scales, indices] =
            ["qweight", "qzeros", "scales", "g_idx"].map(|key| format!("{module}.{key}"));
        let length = |name: &str| file.info(name).and_then(|info| info.shape.first().copied()).unwrap_or(1).max(1);
        let bits = if packing == Packing::Awq { 4 } else { 32 * length(&codes) / columns };
        if ![4, 8].contains(&bits) {
            return Err(file.error(format!("{codes} has {bits} bits for each weight, and only 4 and 8 are supported")));
        }
        let (per_word, count) = (32 / bits, length(&scales));
        let packed = match packing {
            Packing::Awq => [columns, rows.div_ceil(per_word)],
            Packing::Gptq { .. } => [columns.div_ceil(per_word), rows],
        };
        for (name, shape) in [(&codes, packed), (&zeros, [count, rows.div_ceil(per_word)])] {
            let stored = file.shaped(name, &shape)?.dtype;
            if stored != StoredType::I32 {
                return Err(file.error(format!("{name} is {stored}, and must be i32")));
            }
        }
        let scale_type = file.shaped(&scales, &[count, rows])?.dtype;
        if ![StoredType::F16, StoredType::BF16, StoredType::F32].contains(&scale_type) {
            return Err(file.error(format!("{scales} is {scale_type}, and must be f16, bf16 or f32")));
        }

        let groups: Vec<f32> = if file.has(&indices) {
            file.shaped(&indices, &[columns])?;
            file.floats(&indices)?
        } else if columns.is_multiple_of(count) {
            (0..columns).map(|column| (column / (columns / count)) as f32).collect()
        } else {
            return Err(file.error(format!("{scales} has {count} groups, which do not divide {columns} columns")));
        };
        if let Some(group) = groups.iter().find(|group| !(0.0..count as f32).contains(group)) {
            return Err(file.error(format!("{indices} names group {group}, and there are {count}")));
        }
        Ok(Self {
            packing,
            bits,
            rows,
            codes: file.mapped(&codes)?,
            zeros: file.mapped(&zeros)?,
            scales: file.mapped(&scales)?,
            scale_type,
            groups: groups.into_iter().map(|group| group as u32).collect(),
            path: file.file.path().into(),
            module: module.into(),
        })
    }

    /// The one with the longest blocks that each lie in one group. If there is none, the weights are unpacked.
    fn format(&self) -> Format {
        let fits = |len: usize| {
            self.groups.chunks(len).all(|block| block.len() == len && block.iter().all(|group| *group == block[0]))
        };
        match self.bits {
            4 if fits(128) => Format::Int4By128,
            4 if fits(32) => Format::Int4By32,
            8 if fits(32) => Format::Int8By32,
            _ if self.scale_type == StoredType::BF16 => Format::Bf16,
            _ => Format::F16,
        }
    }

    fn view(&self) -> View<'_> {
        let [codes, zeros, scales] = [&self.codes, &self.zeros, &self.scales].map(|bytes| (**bytes).as_ref());
        View { layer: self, codes: codes.as_chunks().0, zeros: zeros.as_chunks().0, scales }
    }

    /// A block is its zero point, the upper three bytes of its scale, and its codes. Nibbles are 16 columns apart.
    fn in_blocks(&self, format: Format) -> Result<Vec<u8>> {
        let (view, len) = (self.view(), if format == Format::Int4By128 { 128 } else { 32 });
        let (block_bytes, row_bytes) = (format.bytes([1, len]), format.bytes([1, self.groups.len()]));
        let mut bytes = vec![0; self.rows * row_bytes];
        bytes.par_chunks_mut(GRAIN * row_bytes).enumerate().try_for_each(|(task, rows)| {
            for left in (0..self.groups.len()).step_by(len) {
                for (row, bytes) in (task * GRAIN..).zip(rows.chunks_mut(row_bytes)) {
                    let (header, codes) = bytes[left / len * block_bytes..][..block_bytes].split_at_mut(4);
                    header.copy_from_slice(&view.scale(row, left).to_le_bytes());
                    if std::mem::replace(&mut header[0], view.zero(row, left)) != 0 {
                        return Err(Error::reading(&self.path, format!("{}.scales are finer than f16", self.module)));
                    }
                    for (index, byte) in codes.iter_mut().enumerate() {
                        let low = left + index / 16 * 32 + index % 16;
                        *byte = match self.bits {
                            4 => view.code(row, low) | view.code(row, low + 16) << 4,
                            _ => view.code(row, left + index),
                        };
                    }
                }
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Rounded to the type of the scales, as their makers do.
    fn unpacked(&self, format: Format) -> Vec<u8> {
        let (view, columns) = (self.view(), self.groups.len());
        let mut values = vec![[0; 2]; self.rows * columns];
        values.par_chunks_mut(GRAIN * columns).enumerate().for_each(|(task, rows)| {
            for column in 0..columns {
                for (row, values) in (task * GRAIN..).zip(rows.chunks_mut(columns)) {
                    let level = f32::from(view.code(row, column)) - f32::from(view.zero(row, column));
                    let value = view.scale(row, column) * level;
                    values[column] = match format {
                        Format::Bf16 => bf16::from_f32(value).to_le_bytes(),
                        _ => f16::from_f32(value).to_le_bytes(),
                    };
                }
            }
        });
        values.into_flattened()
    }
}

/// A layer's tensors, by the row and the column of a weight.
struct View<'a> {
    layer: &'a Layer,
    codes: &'a [[u8; 4]],
    zeros: &'a [[u8; 4]],
    scales: &'a [u8],
}

impl View<'_> {
    fn number(&self, word: [u8; 4], place: usize) -> u8 {
        (u32::from_le_bytes(word) >> (place * self.layer.bits)) as u8 & u8::MAX >> (8 - self.layer.bits)
    }

    /// From a tensor whose words hold neighbouring rows.
    fn across_rows(&self, words: &[[u8; 4]], line: usize, row: usize) -> u8 {
        let Layer { packing, bits, rows, .. } = *self.layer;
        // Shifts, since this runs for every weight.
        let (index, within) = (row >> (5 - bits.ilog2()), row & (32 / bits - 1));
        let word = words[line * (rows * bits).div_ceil(32) + index];
        self.number(word, if packing == Packing::Awq { AWQ_PLACES[within] } else { within })
    }

    fn code(&self, row: usize, column: usize) -> u8 {
        let Layer { packing, bits, rows, .. } = *self.layer;
        match packing {
            Packing::Awq => self.across_rows(self.codes, column, row),
            Packing::Gptq { .. } => self.number(self.codes[column * bits / 32 * rows + row], column & (32 / bits - 1)),
        }
    }

    fn zero(&self, row: usize, column: usize) -> u8 {
        let stored = self.across_rows(self.zeros, self.layer.groups[column] as usize, row);
        match self.layer.packing {
            Packing::Gptq { zeros_less_one: true } => self.number([stored.wrapping_add(1), 0, 0, 0], 0),
            _ => stored,
        }
    }

    fn scale(&self, row: usize, column: usize) -> f32 {
        let index = self.layer.groups[column] as usize * self.layer.rows + row;
        match self.layer.scale_type {
            StoredType::F16 => f16::from_le_bytes(self.scales.as_chunks().0[index]).to_f32(),
            StoredType::BF16 => bf16::from_le_bytes(self.scales.as_chunks().0[index]).to_f32(),
            _ => f32::from_le_bytes(self.scales.as_chunks().0[index]),
        }
    }
}
