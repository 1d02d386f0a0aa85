//! `opsel devices`

use opsel_ops::{DeviceInfo, Precision};
use serde::Serialize;
use serde_json::json;

use super::{DeviceFlags, Exit, Failure, Output};

#[derive(Serialize)]
struct Listing {
    name: &'static str,
    available: bool,
    reason: Option<String>,
    #[serde(flatten)]
    info: Option<DeviceInfo>,
    precision: Option<Precision>,
    /// `null` for any.
    architectures: Option<&'static [&'static str]>,
    options: &'static [&'static str],
}

pub(super) fn run(flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let devices = flags.survey(|device, context| Listing {
        name: device.name(),
        available: context.is_ok(),
        info: context.as_ref().ok().map(|context| context.info()),
        precision: context.as_ref().ok().map(|context| context.precision()),
        reason: context.err(),
        architectures: device.architectures(),
        options: device.options(),
    })?;
    out.result(&json!({ "devices": devices }), || devices.iter().map(describe).collect())?;
    Ok(Exit::Done)
}

fn describe(device: &Listing) -> String {
    let info = device.info.as_ref();
    let facts = [
        ("not here", device.reason.clone()),
        ("runs on", info.map(|info| format!("{} ({})", info.runs_on, info.platform))),
        ("sdk", info.and_then(|info| info.sdk.clone())),
        ("precision", device.precision.map(|precision| precision.to_string())),
        ("architectures", Some(device.architectures.map_or("any".into(), |names| names.join(", ")))),
        ("options", (!device.options.is_empty()).then(|| device.options.join(", "))),
    ];
    let lines = facts.into_iter().filter_map(|(label, value)| Some(format!("  {label:14} {}\n", value?)));
    format!("{}\n{}", device.name, lines.collect::<String>())
}
