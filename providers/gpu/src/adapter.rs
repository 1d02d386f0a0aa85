//! Finds the machine's GPUs, opens one, and learns what it can do. The calls that wgpu marks unsafe are here.

use opsel_ops::{DeviceInfo, Error, Platform, Result};
use pollster::block_on;
use wgpu::{Adapter, AdapterInfo, CooperativeScalarType, DeviceType, Features, InstanceFlags};

/// What the kernels need beyond WebGPU's least limits. Desktop GPUs and both software drivers have it.
const BINDINGS: u32 = 10;
const IMMEDIATE_BYTES: u32 = 128;
pub const SHARED_BYTES: usize = 32 << 10;

/// Buffers up to this size share blocks of the driver's memory, and larger ones take just what they need. In wgpu's own
/// blocks of 256 MiB, a matrix of 130 MiB would take a whole one.
pub const BLOCK_BYTES: u64 = 8 << 20;

const NO_DRIVER: &str = "no GPU driver was found; install your GPU's Vulkan driver and the Vulkan loader (on Debian and \
    Ubuntu `libvulkan1`, with `mesa-vulkan-drivers` for AMD and Intel GPUs and for a software driver); see docs/gpu.md";

/// An open adapter.
pub struct Opened {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: DeviceInfo,
    pub abilities: Abilities,
}

/// What the kernels may use.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub binding_bytes: usize,
    pub memory_bytes: Option<u64>,
    pub subgroups: bool,
    pub largest_subgroup: usize,
    /// The side of its square cooperative matrices of `f16` with `f32` sums.
    pub cooperative_side: Option<usize>,
}

/// The adapters, with the one that is used by default first.
pub fn adapters(flags: InstanceFlags) -> Vec<Adapter> {
    let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let mut adapters = block_on(wgpu::Instance::new(descriptor.with_env()).enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| (lacking(adapter).is_some(), rank(adapter.get_info().device_type)));
    adapters
}

fn rank(kind: DeviceType) -> u8 {
    match kind {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    }
}

/// Only what says that it is a GPU counts as hardware.
fn platform(kind: DeviceType) -> Platform {
    if matches!(kind, DeviceType::Cpu | DeviceType::Other) { Platform::StandIn } else { Platform::Hardware }
}

fn name(info: &AdapterInfo) -> String {
    format!("{} on {:?}", info.name, info.backend)
}

/// A line about each adapter.
pub fn describe(adapters: &[Adapter]) -> Vec<String> {
    let line = |(index, adapter): (usize, &Adapter)| {
        let (info, lacks) = (adapter.get_info(), lacking(adapter).map(|what| format!(", which lacks {what}")));
        format!("{index}: {} ({}){}", name(&info), platform(info.device_type), lacks.unwrap_or_default())
    };
    adapters.iter().enumerate().map(line).collect()
}

fn lacking(adapter: &Adapter) -> Option<String> {
    let limits = adapter.limits();
    let immediate_bytes = limits.max_immediate_size * u32::from(adapter.features().contains(Features::IMMEDIATES));
    let needs = [
        (limits.max_storage_buffers_per_shader_stage, BINDINGS, "storage buffers in a kernel"),
        (immediate_bytes, IMMEDIATE_BYTES, "bytes of push constants"),
        (limits.max_compute_workgroup_storage_size, SHARED_BYTES as u32, "bytes of shared memory"),
        (limits.max_compute_workgroup_size_x, 256, "lanes in a workgroup"),
    ];
    needs.iter().find(|(found, needed, _)| found < needed).map(|(_, needed, what)| format!("{needed} {what}"))
}

/// The first adapter that `wanted` names: by its number, by a part of its name, or as `hardware`.
pub fn choose(mut adapters: Vec<Adapter>, wanted: Option<&str>) -> Result<Adapter> {
    if adapters.is_empty() {
        return Err(Error::unavailable(NO_DRIVER));
    }
    let wanted = wanted.unwrap_or("0");
    let is_wanted = |(index, adapter): (usize, &Adapter)| match wanted {
        "hardware" => platform(adapter.get_info().device_type) == Platform::Hardware,
        // A single digit is never a part of a name, as the 1 of a version would be.
        _ if wanted.len() < 2 => wanted.parse() == Ok(index),
        _ => wanted.parse() == Ok(index) || name(&adapter.get_info()).to_lowercase().contains(&wanted.to_lowercase()),
    };
    let Some(index) = adapters.iter().enumerate().position(is_wanted) else {
        let found = describe(&adapters).join("; ");
        return Err(Error::unavailable(format!("this machine has no adapter `{wanted}`; it has {found}")));
    };
    let adapter = adapters.swap_remove(index);
    match lacking(&adapter) {
        Some(what) => Err(Error::unavailable(format!("{} lacks {what}", name(&adapter.get_info())))),
        None => Ok(adapter),
    }
}

/// Opens `adapter`, and leaves its subgroups unused unless `with_subgroups`.
pub fn open(adapter: &Adapter, with_subgroups: bool) -> Result<Opened> {
    let (info, limits, features) = (adapter.get_info(), adapter.limits(), adapter.features());
    let subgroups = with_subgroups && features.contains(Features::SUBGROUP) && info.subgroup_min_size >= 4;
    let for_matrices = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16;
    // wgpu accepts shapes that the driver does not list.
    let is_listed = |side: &usize| {
        adapter.cooperative_matrix_properties().iter().any(|it| {
            [it.m_size, it.n_size, it.k_size] == [*side as u32; 3]
                && (it.ab_type, it.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
        })
    };
    let has_room = 4 * info.subgroup_max_size <= limits.max_compute_workgroup_size_x;
    let cooperative_side =
        [16, 8].into_iter().find(is_listed).filter(|_| subgroups && has_room && features.contains(for_matrices));

    let mut required_features = Features::IMMEDIATES | features & Features::TIMESTAMP_QUERY;
    required_features.set(Features::SUBGROUP, subgroups);
    required_features.set(for_matrices, cooperative_side.is_some());
    let descriptor = wgpu::DeviceDescriptor {
        required_features,
        required_limits: limits.clone(),
        memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK_BYTES..BLOCK_BYTES },
        // SAFETY: the one experimental feature is cooperative matrices. Their kernel uses only a listed shape, from
        // whole subgroups, on tiles that lie inside its shared memory.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    let opened = block_on(adapter.request_device(&descriptor));
    let (device, queue) = opened.map_err(|error| Error::unavailable(format!("{}: {error}", name(&info))))?;
    let abilities = Abilities {
        binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31) as usize,
        // The rest is for activations and the desktop.
        memory_bytes: own_memory(adapter).map(|bytes| bytes / 10 * 9),
        subgroups,
        largest_subgroup: info.subgroup_max_size as usize,
        cooperative_side,
    };
    let sdk = format!("wgpu 31, {} {}", info.driver, info.driver_info);
    let info = DeviceInfo::new(platform(info.device_type), name(&info)).with_sdk(sdk.trim_end_matches([' ', ',']));
    Ok(Opened { device, queue, info, abilities })
}

/// The largest heap in a discrete GPU's own memory. wgpu does not tell, but Vulkan does.
#[cfg(any(windows, target_os = "linux"))]
fn own_memory(adapter: &Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    let is_discrete = adapter.get_info().device_type == DeviceType::DiscreteGpu;
    // SAFETY: the handles are those of a live adapter, and are only read.
    let memory = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        adapter.shared_instance().raw_instance().get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0).map(|heap| heap.size).max().filter(|_| is_discrete)
}

/// The part of a Mac's memory past which Metal drops work.
#[cfg(target_vendor = "apple")]
fn own_memory(adapter: &Adapter) -> Option<u64> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is that of a live adapter, and is only read.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    Some(adapter.raw_device().recommendedMaxWorkingSetSize())
}

#[cfg(not(any(windows, target_os = "linux", target_vendor = "apple")))]
fn own_memory(_: &Adapter) -> Option<u64> {
    None
}

/// Compiles WGSL with its bounds checks, but without the counters in each loop and the tests before each division, which
/// keep a driver from unrolling.
pub fn shader_module(device: &wgpu::Device, name: &str, source: &str) -> wgpu::ShaderModule {
    let checked = wgpu::ShaderRuntimeChecks::checked();
    let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, int_div_checks: false, ..checked };
    let source = wgpu::ShaderSource::Wgsl(source.into());
    // SAFETY: each loop of a kernel counts up to a size of a validated call, and each divisor is such a size, above 0.
    // Whoever gives the option `kernels` answers for theirs.
    unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label: Some(name), source }, checks) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_gpu_comes_before_a_software_driver_which_is_never_hardware() {
        let mut kinds = [DeviceType::Cpu, DeviceType::IntegratedGpu, DeviceType::Other, DeviceType::DiscreteGpu];
        kinds.sort_by_key(|&kind| rank(kind));
        assert_eq!(kinds[0], DeviceType::DiscreteGpu);
        assert_eq!(kinds.map(platform), [Platform::Hardware, Platform::Hardware, Platform::StandIn, Platform::StandIn]);
    }
}
