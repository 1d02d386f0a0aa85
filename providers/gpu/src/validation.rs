//! The checks of `--device-opt validate=true`: Vulkan's validation layers, and each kernel's translation for the other APIs.

use log::{Level, LevelFilter, Log, Metadata, Record};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use opsel_ops::{Error, Result};
use parking_lot::Mutex;

/// The first complaint that has not been reported. wgpu passes the layers' messages on only through `log`.
static COMPLAINT: Mutex<Option<String>> = Mutex::new(None);

struct Listener;

impl Log for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "wgpu_hal::vulkan::instance"
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let message = record.args().to_string();
        if message.starts_with("InstanceFlags::VALIDATION requested, but unable to find layer") {
            *COMPLAINT.lock() = Some("they are not installed (on Debian and Ubuntu: vulkan-validationlayers)".into());
        } else if record.level() == Level::Error && message.starts_with("VALIDATION") {
            COMPLAINT.lock().get_or_insert(message);
        }
    }

    fn flush(&self) {}
}

/// Starts to listen to the layers.
pub fn listen() -> Result<()> {
    if log::set_logger(&Listener).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
    let is_heard = log::log_enabled!(target: "wgpu_hal::vulkan::instance", Level::Debug);
    is_heard.then_some(()).ok_or_else(|| Error::input("`validate` needs `log`'s logger, and this program has its own"))
}

/// What the layers have found since the last call.
pub fn complaint() -> Option<String> {
    COMPLAINT.lock().take().map(|message| format!("Vulkan's validation layers: {message}"))
}

/// Translates a kernel to MSL, and to HLSL unless it has cooperative matrices, which wgpu does not offer on DX12.
pub fn translate(source: &str) -> Result<(), String> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.map_err(|error| error.emit_to_string(source))?;

    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    msl::write_string(&module, &info, &options, &Default::default()).map_err(|error| format!("to MSL: {error}"))?;
    if module.types.iter().any(|(_, it)| matches!(it.inner, naga::TypeInner::CooperativeMatrix { .. })) {
        return Ok(());
    }
    let (shader_model, immediates_target) = (hlsl::ShaderModel::V6_0, Some(hlsl::BindTarget::default()));
    let options = hlsl::Options { shader_model, immediates_target, ..Default::default() };
    let written = hlsl::Writer::new(String::new(), &options, &Default::default()).write(&module, &info, None);
    written.map(drop).map_err(|error| format!("to HLSL: {error}"))
}
