//! Reads one row of a table where the checkpoint has it.

use opsel_ops::{HostTensor, HostWeight};

use crate::panels::{Float, Format};
use crate::simd::{Halves, LANES, Simd};

#[inline(always)]
pub(crate) fn read_row<S: Simd>(s: S, table: &HostWeight, row: usize, out: &mut [f32]) {
    match (table, Format::of(table)) {
        (HostWeight::Dense(tensor), Some(Format::Dense(float))) => widen(s, tensor, float, row * out.len(), out),
        (HostWeight::Affine(affine), Some(Format::Affine { bits, group_size, scales })) => {
            let (groups, codes) = (out.len() / group_size, &affine.codes().bytes()[row * out.len() * bits / 8..]);
            for (group, out) in out.chunks_mut(group_size).enumerate() {
                let (mut scale, mut bias) = ([0.0], [0.0]);
                widen(s, affine.scales(), scales, row * groups + group, &mut scale);
                widen(s, affine.biases(), scales, row * groups + group, &mut bias);
                for (index, out) in (group * group_size..).zip(out) {
                    let code = u32::from(codes[index * bits / 8]) >> (index * bits % 8) & ((1 << bits) - 1);
                    *out = code as f32 * scale[0] + bias[0];
                }
            }
        }
        _ => table.read_row(row, out),
    }
}

/// Widens the elements from `first` on, which need not be aligned.
#[inline(always)]
fn widen<S: Simd>(s: S, tensor: &HostTensor, float: Float, first: usize, out: &mut [f32]) {
    let size = tensor.dtype().size();
    let bytes = &tensor.bytes()[first * size..][..out.len() * size];
    if float == Float::F32 {
        return bytemuck::must_cast_slice_mut(out).copy_from_slice(bytes);
    }
    for (bytes, out) in bytes.chunks(LANES * size).zip(out.chunks_mut(LANES)) {
        let mut halves: Halves = [0; LANES];
        bytemuck::bytes_of_mut(&mut halves)[..bytes.len()].copy_from_slice(bytes);
        s.store_some(if float == Float::F16 { s.load_f16(&halves) } else { s.load_bf16(&halves) }, out);
    }
}
