//! `opsel devices`

use std::path::PathBuf;

use clap::Args;
use opsel_models::Checkpoint;
use opsel_ops::registry::{self, DeviceEntry};
use opsel_ops::{Context, DeviceInfo, GreedyArgmax, Op, Precision};
use serde::Serialize;
use serde_json::json;

use super::device_flags::Rope;
use super::{DeviceFlags, Exit, Failure, Output};

#[derive(Args)]
pub(super) struct DevicesArgs {
    /// Also list the ops that each device lacks for this model: a folder, a GGUF file, or a Hugging Face id
    model: Option<PathBuf>,
}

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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    adapters: Vec<String>,
    #[serde(flatten)]
    fit: Option<Fit>,
}

/// How a device stands to one model.
#[derive(Serialize)]
struct Fit {
    /// Whether it takes the architecture without `--allow-unlisted`.
    listed: bool,
    /// The model's ops that would fall back to the host.
    missing_ops: Vec<&'static str>,
}

pub(super) fn run(args: &DevicesArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let checkpoint = args.model.as_ref().map(Checkpoint::open).transpose()?;
    let devices = flags.survey(|device, context| Listing {
        name: device.name(),
        available: context.is_ok(),
        info: context.as_ref().ok().map(|context| context.info()),
        precision: context.as_ref().ok().map(|context| context.precision()),
        fit: checkpoint.as_ref().map(|model| Fit::new(model, device, context.as_deref().ok(), flags.rope)),
        reason: context.err(),
        architectures: device.architectures(),
        options: device.options(),
        adapters: device.adapters(),
    })?;
    out.result(&json!({ "devices": devices }), || devices.iter().map(describe).collect())?;
    Ok(Exit::Done)
}

impl Fit {
    /// A device that cannot open here is credited with each provider that is linked in.
    fn new(checkpoint: &Checkpoint, device: &DeviceEntry, context: Option<&Context>, rope: Rope) -> Self {
        let provided: Vec<_> = match context {
            Some(context) => context.providers().iter().filter(|it| it.available).map(|it| it.op).collect(),
            None => registry::providers(device.name()).iter().map(|it| it.op()).collect(),
        };
        let declared = checkpoint.spec().op_counts.clone().only_on(rope.into());
        let lacking = declared.alternatives().map(|counts| {
            counts.keys().copied().chain([GreedyArgmax::NAME]).filter(|op| !provided.contains(op)).collect()
        });
        let mut missing_ops: Vec<_> = lacking.min_by_key(Vec::len).unwrap_or_default();
        missing_ops.sort_unstable();
        missing_ops.dedup();
        let listed = device.architectures().is_none_or(|names| names.contains(&checkpoint.architecture()));
        Self { listed, missing_ops }
    }

    fn lacks(&self) -> String {
        match self.missing_ops[..] {
            [] => "no op of this model".into(),
            ref ops => format!("{}, which would fall back to the host", ops.join(", ")),
        }
    }
}

fn describe(device: &Listing) -> String {
    let (info, fit) = (device.info.as_ref(), device.fit.as_ref());
    let facts = [
        ("not here", device.reason.clone()),
        ("runs on", info.map(|info| format!("{} ({})", info.runs_on, info.platform))),
        ("sdk", info.and_then(|info| info.sdk.clone())),
        ("precision", device.precision.map(|precision| precision.to_string())),
        ("architectures", Some(device.architectures.map_or("any".into(), |names| names.join(", ")))),
        ("options", (!device.options.is_empty()).then(|| device.options.join(", "))),
        ("lacks", fit.map(Fit::lacks)),
        ("not listed", fit.filter(|fit| !fit.listed).map(|_| "this model needs --allow-unlisted".into())),
    ];
    let facts = facts.into_iter().chain(device.adapters.iter().map(|adapter| ("adapter", Some(adapter.clone()))));
    let lines = facts.filter_map(|(label, value)| Some(format!("  {label:14} {}\n", value?)));
    format!("{}\n{}", device.name, lines.collect::<String>())
}
