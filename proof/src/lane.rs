//! A lane is a device on one kind of platform. Evidence and golden pairs belong to a lane.

use opsel_ops::{Context, Platform};

/// The lane that `context` runs in: its device's name, and `-simulator` or `-mock` after it where that applies.
pub fn lane_name(context: &Context) -> String {
    lane_name_on(context.device_name(), context.info().platform)
}

pub(crate) fn lane_name_on(device: &str, platform: Platform) -> String {
    match platform {
        Platform::Hardware | Platform::StandIn => device.to_owned(),
        platform => format!("{device}-{platform}"),
    }
}
