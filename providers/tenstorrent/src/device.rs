//! The device: opening it, and moving tensors, weights and KV blocks in and out.

use std::cell::OnceCell;
use std::env;

use half::bf16;
use opsel_ops::{
    DType, Device, DeviceInfo, DeviceOptions, HostTensor, HostWeight, KvBlock, KvLayout, Platform, Precision, Result,
    Shape, WeightRole,
};

use crate::kv::KvPool;
use crate::ops::RopeTable;
use crate::tiles::{TILE, Tiles, padded};
use crate::ttnn::{Buffer, Chip, ChipInfo, Format};

pub struct Tenstorrent {
    pub chip: Chip,
    chip_info: ChipInfo,
    platform: Platform,
}

/// Floats as tiles, of the size that [`padded`] gives; or ids, as one row that may be longer than they are.
pub struct Activation {
    pub buffer: Buffer,
    pub holds_ids: bool,
    /// Made when it first serves as one: after a fallback, a table is an ordinary upload.
    pub as_rope_table: OnceCell<RopeTable>,
}

impl Activation {
    pub fn floats(buffer: Buffer) -> Self {
        Self { buffer, holds_ids: false, as_rope_table: OnceCell::new() }
    }

    pub fn ids(buffer: Buffer) -> Self {
        Self { holds_ids: true, ..Self::floats(buffer) }
    }
}

/// Reads the variables by which TT-Metal chooses. It names the platform in reports, and changes no call.
fn platform() -> Platform {
    if env::var_os("TT_METAL_SIMULATOR").is_some() {
        Platform::Simulator
    } else if env::var_os("TT_METAL_MOCK_CLUSTER_DESC_PATH").is_some() {
        Platform::Mock
    } else {
        Platform::Hardware
    }
}

impl Tenstorrent {
    pub fn cores(&self) -> usize {
        self.chip_info.grid.0 * self.chip_info.grid.1
    }

    /// `[inputs, outputs]` in tiles, so that a call transposes nothing.
    fn upload_transposed(&self, weight: &HostWeight) -> Result<Buffer> {
        let (outputs, inputs) = (weight.shape().rows(), weight.shape().cols());
        let mut tiles = Tiles::filled([inputs, outputs].map(|size| size.next_multiple_of(TILE)), 0.0);
        let mut row = vec![0.0; inputs];
        for output in 0..outputs {
            weight.read_row(output, &mut row);
            row.iter().enumerate().for_each(|(input, &value)| tiles.set(input, output, value));
        }
        tiles.upload(&self.chip)
    }

    /// Row-major, as a lookup reads it.
    fn upload_table(&self, weight: &HostWeight) -> Result<Buffer> {
        let (rows, cols) = (weight.shape().rows(), weight.shape().cols().next_multiple_of(TILE));
        let (mut table, mut row) = (vec![bf16::ZERO; rows * cols], vec![0.0; weight.shape().cols()]);
        for (index, out) in table.chunks_mut(cols).enumerate() {
            weight.read_row(index, &mut row);
            out.iter_mut().zip(&row).for_each(|(out, &value)| *out = bf16::from_f32(value));
        }
        self.chip.upload(Format::Bf16Rows, [rows, cols], &table)
    }

    fn upload_floats(&self, values: &[f32], shape: Shape) -> Result<Buffer> {
        Tiles::from_rows(padded(shape), values, shape.cols()).upload(&self.chip)
    }
}

impl Device for Tenstorrent {
    const NAME: &'static str = "tenstorrent";
    const OPTIONS: &'static [&'static str] = &["index"];
    const ARCHITECTURES: Option<&'static [&'static str]> =
        Some(&["LlamaForCausalLM", "MistralForCausalLM", "Qwen3ForCausalLM"]);

    type Tensor = Activation;
    type Weight = Buffer;
    type KvCache = KvPool;

    fn open(options: &DeviceOptions) -> Result<Self> {
        let chip = Chip::open(options.get("index")?.unwrap_or(0))?;
        Ok(Self { chip_info: chip.describe()?, chip, platform: platform() })
    }

    fn info(&self) -> DeviceInfo {
        let ChipInfo { architecture, grid: (x, y), .. } = &self.chip_info;
        let kind = match self.platform {
            Platform::Simulator => "simulator",
            Platform::Mock => "mock cluster",
            _ => "card",
        };
        DeviceInfo::new(self.platform, format!("{architecture} {kind}, {x}×{y} cores")).with_sdk(tt_metal_sys::SDK)
    }

    fn precision(&self) -> Precision {
        Precision::Reduced
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Activation> {
        if tensor.dtype().is_float() {
            return self.upload_floats(&tensor.floats(), tensor.shape()).map(Activation::floats);
        }
        self.chip.upload(Format::Uint32Rows, [1, tensor.shape().elements()], &tensor.ids()?).map(Activation::ids)
    }

    fn download(&self, tensor: &Activation, shape: Shape) -> Result<HostTensor> {
        if tensor.holds_ids {
            let mut ids = tensor.buffer.read()?;
            ids.truncate(shape.elements());
            return HostTensor::from_u32(shape, ids);
        }
        HostTensor::from_f32(shape, Tiles::read(&tensor.buffer, padded(shape)[1])?.to_rows(shape))
    }

    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<Buffer> {
        let buffer = match role {
            WeightRole::Matmul => self.upload_transposed(weight),
            WeightRole::Embedding => self.upload_table(weight),
            _ => self.upload_floats(&weight.floats(), weight.shape()),
        };
        weight.release();
        buffer
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<KvPool> {
        KvPool::new(&self.chip, layout)
    }

    fn read_kv(&self, cache: &KvPool, block: usize) -> Result<KvBlock> {
        cache.read(block)
    }

    fn write_kv(&self, cache: &mut KvPool, block: usize, data: &KvBlock) -> Result<()> {
        cache.write(&self.chip, block, data)
    }

    fn activation_dtype(&self) -> DType {
        DType::BF16
    }

    fn kv_block_size(&self) -> usize {
        TILE
    }

    fn memory_bytes(&self) -> Option<u64> {
        Some(self.chip_info.dram_bytes)
    }

    fn sync(&self) -> Result<()> {
        self.chip.synchronize()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        self.chip.programs().into_iter().map(|count| ("programs", count as u64)).collect()
    }

    fn close(&self) -> Result<()> {
        self.chip.close()
    }
}

opsel_ops::register_device!(Tenstorrent);
