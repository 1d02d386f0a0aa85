//! A lane is a device on one kind of platform. Evidence and golden pairs belong to a lane.

use opsel_ops::{Context, Platform, Ranks};

/// The lane that `context` runs in: its device's name, and `-simulator` or `-mock` after it where that applies.
/// With ranks it ends in their number, as `cpu-2-ranks` does.
pub fn lane_name(context: &Context) -> String {
    with_ranks(lane_name_on(context.device_name(), context.info().platform), context.ranks().map_or(1, Ranks::size))
}

pub(crate) fn with_ranks(lane: String, ranks: usize) -> String {
    if ranks > 1 { format!("{lane}-{ranks}-ranks") } else { lane }
}

pub(crate) fn lane_name_on(device: &str, platform: Platform) -> String {
    match platform {
        Platform::Hardware | Platform::StandIn => device.to_owned(),
        platform => format!("{device}-{platform}"),
    }
}
