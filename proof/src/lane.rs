//! A lane is a device on one kind of platform. Evidence and golden pairs belong to a lane.

use opsel_ops::{Context, Platform};

/// The lane that `context` runs in: its device's name, and `-simulator` or `-mock` after it where that applies.
pub fn lane_name(context: &Context) -> String {
    match context.info().platform {
        Platform::Hardware | Platform::StandIn => context.device_name().to_owned(),
        platform => format!("{}-{platform}", context.device_name()),
    }
}
