//! Weights on the device, alone or stacked with the other experts of their layer.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use opsel_ops::kit::Shared;
use opsel_ops::{Call, HostWeight, Result, Weight};

use crate::Gpu;
use crate::adapter::BLOCK_BYTES;
use crate::format::Format;
use crate::matrix::{Element, Matrix, Memory};

/// A weight in its stored width. The same layout serves lookups and products.
pub struct Packed {
    /// Its rows, unless they are still on the host or have moved into a stack.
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
    /// A matrix that would share a block of the driver's memory waits for its first call. It may be one of thousands
    /// of experts, whose blocks would be half empty until they were stacked.
    pub fn new(memory: &Memory, host: &HostWeight, is_vector: bool) -> Result<Self> {
        let alone = match is_vector {
            true => Some(upload_vector(memory, host)?),
            false => (host.size_in_bytes() > BLOCK_BYTES).then(|| upload(memory, &[host])).transpose()?,
        };
        Ok(Self { alone: RefCell::new(alone.map(Rc::new)), stack: RefCell::default(), row_scales: OnceCell::new() })
    }
}

/// Uploads matrices of one shape and format, one below the other.
fn upload(memory: &Memory, hosts: &[&HostWeight]) -> Result<Matrix> {
    let (format, rows, cols) = (Format::of(hosts[0]), hosts[0].shape().rows(), hosts[0].shape().cols());
    let matrix = memory.lasting(hosts.len() * rows, format.row_bytes(cols), Element::Packed(format))?;
    for (host, first) in hosts.iter().zip((0..).step_by(rows)) {
        matrix.write(&memory.stream, first..first + rows, |row, bytes| format.pack(host, row, bytes))?;
        host.release();
    }
    Ok(matrix)
}

/// Uploads a norm's weight or the like, in `f32`.
fn upload_vector(memory: &Memory, host: &HostWeight) -> Result<Matrix> {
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
    Ok(alone.insert(Rc::new(upload(&call.device().memory, &[weight.host()])?)).clone())
}

/// `weights`, which have one shape and format, one below the other, so that a kernel can choose among them.
///
/// They arrive at load one by one, with nothing to say which belong together. So the first call uploads them
/// together, in place of any copies of their own.
pub fn stacked(call: &Call<'_, Gpu>, weights: &[Weight]) -> Result<Rc<Matrix>> {
    let members = weights.iter().map(|weight| call.weight(weight)).collect::<Result<Vec<_>>>()?;
    let mut stack = members[0].stack.borrow_mut();
    let is_same = |stack: &&Stack| stack.members.iter().map(Weak::as_ptr).eq(members.iter().copied().map(Rc::as_ptr));
    if let Some(stack) = stack.as_ref().filter(is_same) {
        return Ok(stack.matrix.clone());
    }
    members.iter().for_each(|member| drop(member.alone.take()));
    // Their memory is free only once the GPU is done with them.
    let memory = &call.device().memory;
    memory.stream.wait()?;
    let all = Rc::new(upload(memory, &Vec::from_iter(weights.iter().map(Weight::host)))?);
    *stack = Some(Stack { members: members.iter().copied().map(Rc::downgrade).collect(), matrix: all.clone() });
    Ok(all)
}
