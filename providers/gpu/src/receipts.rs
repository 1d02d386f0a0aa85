//! Proof that the GPU ran all that it was given.
//!
//! Metal tells of an exhausted working set or a reset only in a command buffer's status, which wgpu does not read. The
//! buffers would then keep their old contents in silence. So each pass ends by adding one to a count on the GPU, which is
//! read with every result.

use std::cell::Cell;

use opsel_ops::{Error, Result};
use wgpu::{Buffer, BufferUsages};

use crate::stream::Dispatch;

const KERNEL: &str = "@group(0) @binding(0) var<storage, read_write> count: u32;
    @compute @workgroup_size(1) fn main() { count += 1u; }";

pub struct Receipts {
    pub count: Buffer,
    /// Adds one to it.
    pub dispatch: Dispatch,
    issued: Cell<u32>,
}

impl Receipts {
    pub const BYTES: usize = size_of::<u32>();

    pub fn new(device: &wgpu::Device) -> Self {
        let (size, usage) = (Self::BYTES as u64, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let count =
            device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &crate::adapter::shader_module(device, "receipt", KERNEL),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: count.as_entire_binding() }],
        });
        let dispatch = Dispatch { pipeline, bind_group, immediates: Vec::new(), grid: [1, 1] };
        Self { count, dispatch, issued: Cell::new(0) }
    }

    /// Notes a pass that ends with [`Self::dispatch`].
    pub fn expect_one(&self) {
        self.issued.update(|issued| issued.wrapping_add(1));
    }

    /// Takes the count off the end of `bytes`, and compares it.
    pub fn check(&self, bytes: &mut Vec<u8>) -> Result<()> {
        let found = bytes.split_off(bytes.len() - Self::BYTES);
        (found == self.issued.get().to_le_bytes()).then_some(()).ok_or_else(|| {
            Error::device(
                "the GPU dropped some of its work: it ran out of memory or its driver reset it, so the model must be \
                 loaded again",
            )
        })
    }
}
