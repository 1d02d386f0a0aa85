//! Runs that start from nothing, since what an earlier run left in a device's memory can hide a fault or cause one.

use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, ContextOptions, ErrorKind, Result};

/// Runs `work` on a new context with the options of `context`, after `change`.
///
/// A device that can be open only once has `context` closed first.
pub(crate) fn on_fresh<T>(
    context: &Context,
    change: impl Fn(ContextOptions) -> ContextOptions,
    work: impl FnOnce(&Context) -> Result<T>,
) -> Result<T> {
    let fresh = match context.reopen(&change) {
        Err(error) if error.kind() == ErrorKind::Unavailable => context.close().and_then(|()| context.reopen(change)),
        opened => opened,
    }?;
    let value = work(&fresh)?;
    fresh.close().map(|()| value)
}
