//! FP8 and MXFP4, which are read where the file has them.

use opsel_ops::{Bytes, GgmlWeight, HostTensor, HostWeight, Result, Shape};
use safetensors::Dtype;

use super::Module;
use super::scheme::Scheme;

/// Elements that share an exponent in MXFP4.
const RUN: usize = 32;

/// Powers of two, each as its exponent plus 127.
const EXPONENTS: [Dtype; 2] = [Dtype::U8, Dtype::F8_E8M0];

/// GPT-OSS's experts, with a dimension for the blocks of a row.
pub(super) fn mxfp4_blocks(module: &mut Module<'_>) -> Result<HostWeight> {
    let codes = module.bytes("_blocks", &[Dtype::U8], &[module.shape.rows(), module.shape.cols() / RUN, RUN / 2])?;
    mxfp4(module, codes, "_scales")
}

pub(super) fn mxfp4_packed(module: &mut Module<'_>) -> Result<HostWeight> {
    let codes = module.bytes(".weight_packed", &[Dtype::U8], &[module.shape.rows(), module.shape.cols() / 2])?;
    module.ignore(".weight_shape");
    mxfp4(module, codes, ".weight_scale")
}

pub(super) fn mxfp4(module: &mut Module<'_>, codes: Bytes, scales: &str) -> Result<HostWeight> {
    let exponents = module.bytes(scales, &EXPONENTS, &[module.shape.rows(), module.shape.cols() / RUN])?;
    module.checked(scales, GgmlWeight::mxfp4(module.stacked_shape(), codes, exponents).map(HostWeight::Ggml))
}

/// The E4M3 tensor `suffix` with its scales. Those named `scale_inv` multiply too: they undo a division.
pub(super) fn fp8(module: &mut Module<'_>, suffix: &str, scheme: &Scheme) -> Result<HostWeight> {
    let (rows, cols) = (module.shape.rows(), module.shape.cols());
    let codes = module.bytes(suffix, &[Dtype::F8_E4M3], &[rows, cols])?;
    let name = Some(format!("{suffix}_scale")).filter(|name| module.has(name)).unwrap_or(format!("{suffix}_scale_inv"));
    let (tile, dims) = (module.tile(&name, &scheme.tiles, false)?, module.dims(&name)?);
    let stored = match module.dtype(&name).is_some_and(|dtype| EXPONENTS.contains(&dtype)) {
        true => Scales::Exponents(module.bytes(&name, &EXPONENTS, &dims)?),
        false => Scales::Floats(module.floats(&name, &dims)?),
    };

    // Tiles start afresh in each matrix of a stack. Where they do not fill one, each row gets scales of its own.
    let (grid, count) = (module.grid(tile), module.stack.unwrap_or(1));
    let height = if count == 1 || rows.is_multiple_of(tile.rows()) { tile.rows() } else { 1 };
    let scales = Bytes::deferred(count * rows.div_ceil(height) * grid.cols(), move || {
        let (values, mut scales) = (stored.values(), Vec::<f32>::new());
        for matrix in values.chunks(grid.elements()) {
            for row in (0..rows).step_by(height) {
                scales.extend(&matrix[row / tile.rows() * grid.cols()..][..grid.cols()]);
            }
        }
        scales
    });
    let weight = GgmlWeight::fp8(module.stacked_shape(), codes, scales, Shape::new(height, tile.cols()));
    module.checked(suffix, weight.map(HostWeight::Ggml))
}

enum Scales {
    Floats(HostTensor),
    Exponents(Bytes),
}

impl Scales {
    fn values(&self) -> Vec<f32> {
        match self {
            Self::Floats(tensor) => tensor.floats().into_owned(),
            Self::Exponents(bytes) => bytes.iter().map(|&byte| (f32::from(byte) - 127.0).exp2()).collect(),
        }
    }
}
