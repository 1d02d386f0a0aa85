//! The device: opening it, moving tensors, weights and KV blocks in and out, and recording steps.

use std::env;

use opsel_ops::replay::Recording;
use opsel_ops::{
    DType, Device, DeviceInfo, DeviceOptions, HostTensor, HostWeight, KvBlock, KvLayout, PlannedWeight, Platform,
    Precision, Result, Shape, Step, WeightRole,
};

use crate::inputs;
use crate::kv::KvPool;
use crate::matrix::Matrix;
use crate::ops::RopeMatrices;
use crate::tally::Tally;
use crate::tiles::TILE;
use crate::ttnn::{Chip, ChipInfo};
use crate::weight::{ChipWeight, WeightFormat};

pub type Call<'a> = opsel_ops::Call<'a, Tenstorrent>;

/// One Tenstorrent chip. It is the `Device` of a provider, which works with [`Matrix`] and [`ChipWeight`].
pub struct Tenstorrent {
    pub(crate) chip: Chip,
    pub(crate) rope_matrices: RopeMatrices,
    pub(crate) tally: Tally,
    chip_info: ChipInfo,
    platform: Platform,
    weights: WeightFormat,
    /// Traces need it.
    has_fast_dispatch: bool,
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

impl Device for Tenstorrent {
    const NAME: &'static str = "tenstorrent";
    const OPTIONS: &'static [&'static str] = &["index", "weights"];
    const ARCHITECTURES: Option<&'static [&'static str]> = Some(&[
        "GPT2LMHeadModel",
        "Gemma2ForCausalLM",
        "Gemma3ForCausalLM",
        "Gemma3ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "GraniteForCausalLM",
        "LlamaForCausalLM",
        "Ministral3ForCausalLM",
        "MinistralForCausalLM",
        "Mistral3ForConditionalGeneration",
        "MistralForCausalLM",
        "Olmo2ForCausalLM",
        "Olmo3ForCausalLM",
        "Phi3ForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "SmolLM3ForCausalLM",
    ]);

    type Tensor = Matrix;
    type Weight = ChipWeight;
    type KvCache = KvPool;

    fn open(options: &DeviceOptions) -> Result<Self> {
        let weights = options.get("weights")?.unwrap_or_default();
        let chip = Chip::open(options.get("index")?.unwrap_or(0))?;
        let (rope_matrices, tally): (_, Tally) = Default::default();
        tally.skip_to(chip.traffic());
        let has_fast_dispatch = env::var_os("TT_METAL_SLOW_DISPATCH_MODE").is_none();
        Ok(Self {
            chip_info: chip.describe()?,
            chip,
            rope_matrices,
            tally,
            platform: platform(),
            weights,
            has_fast_dispatch,
        })
    }

    fn info(&self) -> DeviceInfo {
        let ChipInfo { architecture, grid: (x, y), .. } = &self.chip_info;
        let kind = match self.platform {
            Platform::Simulator => "simulator",
            Platform::Mock => "mock cluster",
            _ => "card",
        };
        let dispatch = if self.has_fast_dispatch { "" } else { ", slow dispatch" };
        let weights = if self.weights == WeightFormat::Bfp8 { ", bfp8 weights" } else { "" };
        DeviceInfo::new(self.platform, format!("{architecture} {kind}, {x}×{y} cores{dispatch}{weights}"))
            .with_sdk(tt_metal_sys::SDK)
    }

    fn precision(&self) -> Precision {
        Precision::Reduced
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Matrix> {
        Matrix::upload(&self.chip, tensor)
    }

    fn download(&self, tensor: &Matrix, shape: Shape) -> Result<HostTensor> {
        tensor.download(shape)
    }

    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<ChipWeight> {
        let prepared = ChipWeight::upload(&self.chip, weight, role, self.weights);
        weight.release();
        prepared
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<KvPool> {
        KvPool::new(&self.chip, layout)
    }

    fn read_kv(&self, cache: &KvPool, block: usize) -> Result<KvBlock> {
        cache.read(block)
    }

    fn write_kv(&self, cache: &mut KvPool, block: usize, data: &KvBlock) -> Result<()> {
        cache.write(block, data)
    }

    fn activation_dtype(&self) -> DType {
        DType::BF16
    }

    fn holds_f32(tensor: &Matrix) -> bool {
        tensor.holds_f32()
    }

    fn kv_block_size(&self) -> usize {
        TILE
    }

    fn memory_bytes(&self) -> Option<u64> {
        Some(self.chip_info.dram_bytes)
    }

    fn weight_bytes(&self, planned: &PlannedWeight) -> u64 {
        planned.roles.iter().map(|&role| self.weights.size_in_bytes(planned.host.shape(), role)).sum()
    }

    fn finish_step(&self, _: &[&Matrix]) -> Result<()> {
        self.tally.finish_step(self.chip.traffic());
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.chip.synchronize()
    }

    fn bucket(&self, step: &Step) -> Option<u64> {
        // The mock loads no kernels that a trace could point to, and TT-Metal crashes when it is asked for one there.
        inputs::bucket(step).filter(|_| self.has_fast_dispatch && self.platform != Platform::Mock)
    }

    fn record(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>> {
        let trace = self.chip.capture(pass);
        self.tally.skip_to(self.chip.traffic());
        Ok(Box::new(trace?))
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let programs = self.chip.programs().map(|count| ("programs", count as u64));
        programs.into_iter().chain(self.tally.counters(self.chip.traffic())).collect()
    }

    fn close(&self) -> Result<()> {
        self.chip.close()
    }
}

opsel_ops::register_device!(Tenstorrent);
