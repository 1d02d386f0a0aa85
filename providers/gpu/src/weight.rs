//! Weights on the device, alone or stacked with the other experts of their layer.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use opsel_ops::kit::Shared;
use opsel_ops::{Call, HostWeight, Result, Weight};

use crate::Gpu;
use crate::format::Format;
use crate::matrix::{Element, Matrix, Memory};

/// A weight in its stored width. The same layout serves lookups and products.
pub struct Packed {
    /// Its rows, unless they have moved into a stack.
    alone: RefCell<Option<Rc<Matrix>>>,
    /// The stack that it is the first of.
    stack: RefCell<Option<Stack>>,
    /// What `kernels/row_scales.wgsl` makes of it, once a kernel has needed that.
    pub row_scales: OnceCell<Matrix>,
}

struct Stack {
    members: Vec<Weak<Shared<Packed>>>,
    matrix: Rc<Matrix>,
}

impl Packed {
    pub fn new(matrix: Matrix) -> Self {
        Self { alone: RefCell::new(Some(Rc::new(matrix))), stack: RefCell::default(), row_scales: OnceCell::new() }
    }
}

/// Uploads a matrix for lookups and products.
pub fn upload_matrix(memory: &Memory, host: &HostWeight) -> Result<Matrix> {
    let (format, shape) = (Format::of(host), host.shape());
    let matrix = memory.lasting(shape.rows(), format.row_bytes(shape.cols()), Element::Packed(format))?;
    matrix.write(&memory.stream, 0..shape.rows(), |row, bytes| format.pack(host, row, bytes))?;
    host.release();
    Ok(matrix)
}

/// Uploads a norm's weight or the like, in `f32`.
pub fn upload_vector(memory: &Memory, host: &HostWeight) -> Result<Matrix> {
    let (values, matrix) = (host.floats(), memory.lasting(1, 4 * host.shape().cols(), Element::Float)?);
    matrix.write(&memory.stream, 0..1, |_, bytes| bytes.copy_from_slice(bytemuck::cast_slice(&values)))?;
    Ok(matrix)
}

/// The rows of `weight`.
pub fn matrix(call: &Call<'_, Gpu>, weight: &Weight) -> Result<Rc<Matrix>> {
    let mut alone = call.weight(weight)?.alone.borrow_mut();
    if let Some(matrix) = &*alone {
        return Ok(matrix.clone());
    }
    call.count_upload(weight.host().size_in_bytes() as usize);
    Ok(alone.insert(Rc::new(upload_matrix(&call.device().memory, weight.host())?)).clone())
}

/// `weights`, which have one shape and format, one below the other, so that a kernel can choose among them.
///
/// They arrive at load one by one, with nothing to say which belong together. So the first call moves them.
pub fn stacked(call: &Call<'_, Gpu>, weights: &[Weight]) -> Result<Rc<Matrix>> {
    let members = weights.iter().map(|weight| call.weight(weight)).collect::<Result<Vec<_>>>()?;
    let mut stack = members[0].stack.borrow_mut();
    let is_same = |stack: &&Stack| stack.members.iter().map(Weak::as_ptr).eq(members.iter().copied().map(Rc::as_ptr));
    if let Some(stack) = stack.as_ref().filter(is_same) {
        return Ok(stack.matrix.clone());
    }
    let (memory, first) = (&call.device().memory, matrix(call, &weights[0])?);
    let all = Rc::new(memory.lasting(weights.len() * first.rows, first.row_bytes, first.element)?);
    for (index, weight) in weights.iter().enumerate() {
        all.copy_from(&memory.stream, &*matrix(call, weight)?, index * first.rows)?;
    }
    members.iter().for_each(|member| drop(member.alone.take()));
    // Their memory is free only once the copies are done, and the next stack needs it.
    memory.stream.wait()?;
    *stack = Some(Stack { members: members.iter().copied().map(Rc::downgrade).collect(), matrix: all.clone() });
    Ok(all)
}
