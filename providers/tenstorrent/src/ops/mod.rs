//! The provider `ttnn`, and what its ops share.

mod attention;
mod cache_write;
mod rope;
mod rowwise;

use std::cell::RefCell;
use std::rc::Rc;

use opsel_ops::{Result, Shape, Step};

pub use self::rope::RopeTable;
use crate::device::{Activation, Tenstorrent};
use crate::tiles::{Tiles, padded};
use crate::ttnn::{Buffer, Format};

type Call<'a> = opsel_ops::Call<'a, Tenstorrent>;

struct Ttnn;

const NAME: &str = "ttnn";

/// The tiles of `buffer`, seen again as an activation of `shape`.
fn activation(buffer: &Buffer, shape: Shape) -> Result<Activation> {
    let [rows, cols] = padded(shape);
    buffer.view([1, 1, rows, cols]).map(Activation::floats)
}

/// Uploads rows of `cols` numbers that say where to read or write, and counts them.
fn upload_indices(call: &Call<'_>, format: Format, indices: &[u32], cols: usize) -> Result<Buffer> {
    call.count_upload(size_of_val(indices));
    call.device().chip.upload(format, [indices.len() / cols, cols], indices)
}

/// Uploads row numbers for [`Buffer::lookup`].
fn upload_row_numbers(call: &Call<'_>, rows: &[u32]) -> Result<Buffer> {
    upload_indices(call, Format::Uint32Rows, rows, rows.len())
}

fn upload_tiles(call: &Call<'_>, tiles: &Tiles) -> Result<Buffer> {
    call.count_upload(tiles.size_in_bytes());
    tiles.upload(&call.device().chip)
}

/// Runs `derive` once a step for each `key`. Keys are compared whole, so they need not fit a number.
fn once_a_step<K: PartialEq + 'static, V: 'static>(
    call: &Call<'_>,
    step: &Step,
    key: K,
    derive: impl FnOnce() -> Result<V>,
) -> Result<Rc<V>> {
    let known = call.per_step(step, 0, || Ok(RefCell::new(Vec::<(K, Rc<V>)>::new())))?;
    if let Some((_, value)) = known.borrow().iter().find(|(known, _)| *known == key) {
        return Ok(value.clone());
    }
    let value = Rc::new(derive()?);
    known.borrow_mut().push((key, value.clone()));
    Ok(value)
}
