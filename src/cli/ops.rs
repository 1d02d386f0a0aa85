//! `opsel ops`

use opsel_ops::{ProviderStatus, registry};
use serde_json::json;

use super::{DeviceFlags, Exit, Failure, Output, table};

pub(super) fn run(flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let by_device = flags.survey(|device, context| {
        let providers = context.map(|context| context.providers()).unwrap_or_else(|reason| {
            let entries = registry::providers(device.name()).into_iter();
            entries.map(|entry| ProviderStatus::new(entry, Some(reason.clone()))).collect()
        });
        (device.name(), providers)
    })?;
    let mut rows = Vec::new();
    for (op, is_fused) in registry::ops().iter().map(|op| (op.name(), op.is_fused())) {
        for (device, providers) in &by_device {
            let row = |provider: &str, priority: String, status: &str| {
                [op.to_owned(), (*device).to_owned(), provider.to_owned(), priority, status.to_owned()]
            };
            let before = rows.len();
            rows.extend(providers.iter().filter(|status| status.op == op).map(|status| {
                row(status.provider, status.priority.to_string(), status.reason.as_deref().unwrap_or("available"))
            }));
            if rows.len() == before {
                let instead = if is_fused { "runs as its parts" } else { "falls back to the host" };
                rows.push(row("-", String::new(), &format!("no provider: {instead}")));
            }
        }
    }
    let providers: Vec<_> = by_device.iter().flat_map(|(_, providers)| providers).collect();
    let text = || table::render(["op", "device", "provider", "priority", "status"], rows);
    out.result(&json!({ "providers": providers }), text)?;
    Ok(Exit::Done)
}
