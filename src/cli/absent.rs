//! What a build may have left out.

use opsel_ops::{ErrorKind, registry};

use super::Failure;

/// Each device, and the feature that links it. The feature also names its page in docs/.
const OPTIONAL_DEVICES: [(&str, &str); 4] =
    [("gpu", "gpu"), ("metal", "metal"), ("mlx-cpu", "metal"), ("tenstorrent", "tenstorrent")];

/// Tells a device that this build left out from a misspelt one: it is unavailable, and not bad usage.
pub(super) fn refuse(device: &str) -> Result<(), Failure> {
    let is_linked = registry::devices().iter().any(|entry| entry.name() == device);
    match OPTIONAL_DEVICES.iter().find(|(name, _)| *name == device) {
        Some((_, feature)) if !is_linked => Err(Failure::new(
            ErrorKind::Unavailable,
            format!(
                "device `{device}` is unavailable: this program was built without it; build opsel with `--features \
                 {feature}`, for which docs/{feature}.md lists what is needed"
            ),
        )),
        _ => Ok(()),
    }
}

pub(super) fn refuse_ranks(ranks: Option<u16>) -> Result<(), Failure> {
    if cfg!(feature = "mpi") || ranks <= Some(1) {
        return Ok(());
    }
    let advice = "build opsel with `--features mpi`, for which docs/ranks.md lists what is needed";
    Err(Failure::new(
        ErrorKind::Unavailable,
        format!("--tensor-parallel is unavailable: this program has no MPI; {advice}"),
    ))
}
