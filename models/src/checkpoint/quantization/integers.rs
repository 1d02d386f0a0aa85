//! GPTQ, AWQ and the integer formats of compressed-tensors, as affine weights.
//!
//! In each an element is `(code - zero) * scale`, so its bias is `-zero * scale`.

use std::array::from_fn;

use opsel_ops::{AffineWeight, Bytes, DType, HostTensor, HostWeight, Result, Shape};
use safetensors::Dtype;

use super::scheme::{Method, Scheme};
use super::{CONFIG, Module};
use crate::files::derived;

const WORDS: [Dtype; 2] = [Dtype::I32, Dtype::U32];

/// The zero point of the tile at a row and a column of the scales' grid.
type Zeros = Box<dyn Fn(usize, usize) -> u32 + Send>;

/// GPTQ and AWQ, whose tensors all have a column for each output.
pub(super) fn by_columns(module: &mut Module<'_>, scheme: &Scheme) -> Result<HostWeight> {
    let (rows, cols, is_awq) = (module.shape.rows(), module.shape.cols(), scheme.method == Method::Awq);
    // A word of AWQ holds codes of neighbouring outputs, and one of GPTQ codes of neighbouring inputs.
    let dims = |bits: usize| if is_awq { [cols, rows.div_ceil(32 / bits)] } else { [cols / (32 / bits), rows] };
    let (bits, stored) = words(module, ".qweight", scheme, dims)?;
    let codes = derived(rows * cols * bits / 8, move || {
        let codes = match (is_awq, bits) {
            (true, 4) => turn_awq::<8>(&stored, rows, cols),
            (true, _) => turn_awq::<4>(&stored, rows, cols),
            (false, _) => turn_words(&stored, rows),
        };
        stored.release();
        codes
    });

    let tile = module.tile(".scales", &scheme.tiles, true)?;
    check_order(module, ".g_idx", tile, "desc_act")?;
    let (groups, per_word) = (module.grid(tile).cols(), 32 / bits);
    let stored = module.bytes(".qzeros", &WORDS, &[groups, rows.div_ceil(per_word)])?;
    // The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
    let ones =
        if scheme.method == (Method::Gptq { is_first_version: true }) { u32::MAX / ((1 << bits) - 1) } else { 0 };
    let zeros = Box::new(move |row: usize, group: usize| {
        let word = word(&stored, group * rows.div_ceil(per_word) + row / per_word).wrapping_add(ones);
        field(word, if is_awq { awq_place(row % per_word, per_word) } else { row % per_word }, bits)
    });
    let scales = module.floats(".scales", &module.dims(".scales")?)?;

    // Some writers give every module a bias, of zeros where the model has none.
    if module.weights.tensors().get(&module.name(".bias")).is_some_and(|bias| bias.bytes.iter().all(|&byte| byte == 0))
    {
        module.ignore(".bias");
    }
    let groups = Groups { scales, turned: true, tile, zeros, is_symmetric: scheme.is_symmetric };
    affine(module, ".qweight", codes, bits, groups)
}

/// compressed-tensors' `pack-quantized`, whose codes are already in the order of an affine weight.
pub(super) fn packed(module: &mut Module<'_>, scheme: &Scheme) -> Result<HostWeight> {
    let (rows, cols) = (module.shape.rows(), module.shape.cols());
    let (bits, codes) = words(module, ".weight_packed", scheme, |bits| [rows, cols * bits / 32])?;
    module.ignore(".weight_shape");
    let groups = groups_by_rows(module, scheme, bits)?;
    affine(module, ".weight_packed", codes, bits, groups)
}

/// compressed-tensors' `int-quantized`, with a signed byte for each code.
pub(super) fn bytes(module: &mut Module<'_>, scheme: &Scheme) -> Result<HostWeight> {
    let signed = module.bytes(".weight", &[Dtype::I8], &[module.shape.rows(), module.shape.cols()])?;
    let codes = derived(signed.len(), move || {
        let codes = signed.iter().map(|code| code ^ 128).collect();
        signed.release();
        codes
    });
    let groups = groups_by_rows(module, scheme, 8)?;
    affine(module, ".weight", codes, 8, groups)
}

/// The scales and zero points of compressed-tensors.
fn groups_by_rows(module: &mut Module<'_>, scheme: &Scheme, bits: usize) -> Result<Groups> {
    const ZEROS: &str = ".weight_zero_point";
    let tile = module.tile(".weight_scale", &scheme.tiles, false)?;
    check_order(module, ".weight_g_idx", tile, "actorder")?;
    let (dims, grid, middle) = (module.dims(".weight_scale")?, module.grid(tile), 1 << (bits - 1));
    let zeros: Zeros = match module.dtype(ZEROS) {
        None if scheme.is_symmetric || scheme.has_symmetric_group => Box::new(move |_, _| middle),
        Some(Dtype::I8) => {
            let stored = module.bytes(ZEROS, &[Dtype::I8], &dims)?;
            Box::new(move |row, col| middle.wrapping_add_signed(stored[row * grid.cols() + col].cast_signed().into()))
        }
        _ => {
            let per_word = 32 / bits;
            let stored = module.bytes(ZEROS, &WORDS, &[grid.rows().div_ceil(per_word), grid.cols()])?;
            Box::new(move |row, col| field(word(&stored, row / per_word * grid.cols() + col), row % per_word, bits))
        }
    };
    let scales = module.floats(".weight_scale", &dims)?;
    Ok(Groups { scales, turned: false, tile, zeros, is_symmetric: scheme.is_symmetric || !module.has(ZEROS) })
}

/// The width of a tensor's codes, which its dimensions tell, and its words.
fn words(
    module: &mut Module<'_>,
    suffix: &str,
    scheme: &Scheme,
    dims: impl Fn(usize) -> [usize; 2],
) -> Result<(usize, Bytes)> {
    let found = module.dims(suffix)?;
    let Some(&bits) = scheme.widths.iter().find(|&&bits| found == dims(bits)).or(scheme.widths.first()) else {
        return Err(module.error(suffix, format!("is stored, but {CONFIG} quantises no weights to integers")));
    };
    Ok((bits, module.bytes(suffix, &WORDS, &dims(bits))?))
}

/// A module may list the group of each input. An affine weight's groups are of neighbours.
fn check_order(module: &mut Module<'_>, suffix: &str, tile: Shape, setting: &str) -> Result<()> {
    if !module.has(suffix) {
        return Ok(());
    }
    let (cols, groups) = (module.shape.cols(), module.bytes(suffix, &WORDS, &[module.shape.cols()])?);
    if (0..cols).all(|input| word(&groups, input) as usize == input / tile.cols()) {
        return Ok(());
    }
    let problem =
        format!("groups the inputs in activation order, which is not supported: use a build without `{setting}`");
    Err(module.error(suffix, problem))
}

struct Groups {
    scales: HostTensor,
    /// Whether the scales have a column for each output, in place of a row.
    turned: bool,
    tile: Shape,
    zeros: Zeros,
    is_symmetric: bool,
}

fn affine(module: &Module<'_>, suffix: &str, codes: Bytes, bits: usize, groups: Groups) -> Result<HostWeight> {
    let Groups { scales, turned, tile, zeros, is_symmetric } = groups;
    let (shape, grid) = (module.shape, module.grid(tile));
    if module.stack.is_some() {
        return Err(module.error(suffix, "stacks several matrices, which its quantisation does not support"));
    }
    // A longer group becomes several that have its scale.
    let fits = |size: &usize| shape.cols().is_multiple_of(*size) && tile.cols().is_multiple_of(*size);
    let Some(size) = [128, 64, 32].into_iter().find(fits) else {
        return Err(module.error(suffix, format!("has {} inputs, no multiple of 32", shape.cols())));
    };
    // A scale times a power of two is exact in the scale's own type, and times any other zero point only in `f32`.
    let (dtype, each) =
        (if is_symmetric { scales.dtype() } else { DType::F32 }, Shape::new(shape.rows(), shape.cols() / size));
    let len = each.elements() * dtype.size();
    let both = derived(2 * len, move || {
        let (stored, mut values) = (scales.floats(), vec![0.0; 2 * each.elements()]);
        for row in 0..each.rows() {
            for group in 0..each.cols() {
                let (down, across, at) = (row / tile.rows(), group * size / tile.cols(), row * each.cols() + group);
                let scale = stored[if turned { across * grid.rows() + down } else { down * grid.cols() + across }];
                (values[at], values[each.elements() + at]) = (scale, -scale * zeros(down, across).cast_signed() as f32);
            }
        }
        scales.bytes().release();
        let both = HostTensor::from_floats(Shape::new(2, each.elements()), dtype, values);
        both.expect("the values fill the shape, and the type is a float").bytes().to_vec()
    });
    let codes = HostTensor::new(Shape::new(shape.rows(), shape.cols() * bits / 32), DType::U32, codes)?;
    let half = |start: usize| HostTensor::new(each, dtype, both.slice(start..start + len)?);
    module.checked(suffix, AffineWeight::new(codes, half(0)?, half(len)?, bits, size).map(HostWeight::Affine))
}

#[inline]
fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

fn field(word: u32, place: usize, bits: usize) -> u32 {
    word >> (place * bits) & ((1 << bits) - 1)
}

/// A word of AWQ has the codes of its even outputs first.
#[inline]
fn awq_place(output: usize, per_word: usize) -> usize {
    output / 2 + output % 2 * per_word / 2
}

/// Stored rows that are turned together, so that the cache holds the lines that are read and those that are written.
const BAND: usize = 16;

/// Transposes words that have a column for each of `rows` outputs.
fn turn_words(stored: &[u8], rows: usize) -> Vec<u8> {
    let words = stored.as_chunks::<4>().0;
    let (len, mut out) = (words.len() / rows, vec![[0; 4]; words.len()]);
    for (first, band) in (0..).step_by(BAND).zip(words.chunks(BAND * rows)) {
        for (row, out) in out.chunks_exact_mut(len).enumerate() {
            out[first..].iter_mut().zip(band[row..].iter().step_by(rows)).for_each(|(out, word)| *out = *word);
        }
    }
    out.into_flattened()
}

/// Transposes AWQ's codes, of which a word has `N`, in squares of `N` words.
fn turn_awq<const N: usize>(stored: &[u8], rows: usize, cols: usize) -> Vec<u8> {
    let (stored_len, len) = (rows.div_ceil(N), cols / N);
    let mut out = vec![[0; 4]; stored_len * N * len];
    for first in (0..len).step_by(BAND) {
        for across in 0..stored_len {
            for down in first..len.min(first + BAND) {
                let square = turn_square::<N>(from_fn(|input| word(stored, (down * N + input) * stored_len + across)));
                for output in 0..N {
                    out[(across * N + output) * len + down] = square[awq_place(output, N)].to_le_bytes();
                }
            }
        }
    }
    out.truncate(rows * len);
    out.into_flattened()
}

/// Swaps the two far corners of the square, then those of each of its quarters, and so on.
#[inline]
fn turn_square<const N: usize>(mut words: [u32; N]) -> [u32; N] {
    for (shift, mask) in [(16, 0x0000_ffff), (8, 0x00ff_00ff), (4, 0x0f0f_0f0f)] {
        let apart = shift * N / 32;
        for upper in (0..N).filter(|upper| upper & apart != 0) {
            let differing = (words[upper - apart] >> shift ^ words[upper]) & mask;
            words[upper - apart] ^= differing << shift;
            words[upper] ^= differing;
        }
    }
    words
}
