//! The one hook that timing, tracing and diff hang on.

use std::time::Instant;

use crate::conformance::{Deviation, Expected, ShadowKv};
use crate::inspect::Operands;
use crate::{Context, Op, Result, Tensor};

/// Sees each call of a context just after it ran. See [`Context::observe`].
pub trait Observer {
    /// Looks at one call. An error ends the call, and so the run.
    fn observe(&self, call: &CallEvent<'_>) -> Result<()>;
}

/// A call's arguments without their op's type.
pub(crate) trait AnyCall {
    fn arguments(&self) -> String;
    fn operands(&self, context: &Context) -> Result<Operands>;
    fn replay(&self, context: &Context, shadow: &mut ShadowKv) -> Result<Expected>;
}

pub(crate) struct Replay<'r, 'a, O: Op> {
    pub(crate) args: &'r O::Args<'a>,
}

impl<O: Op> AnyCall for Replay<'_, '_, O> {
    fn arguments(&self) -> String {
        // The name of the arguments' type says nothing that the op's name does not.
        let text = format!("{:?}", self.args);
        let fields = text.split_once(" { ").and_then(|(_, rest)| rest.strip_suffix(" }"));
        fields.unwrap_or(&text).to_owned()
    }

    fn operands(&self, context: &Context) -> Result<Operands> {
        Operands::of::<O>(context, self.args)
    }

    fn replay(&self, context: &Context, shadow: &mut ShadowKv) -> Result<Expected> {
        Expected::of::<O>(context, self.args, shadow)
    }
}

/// A call that has just run.
pub struct CallEvent<'a> {
    pub(crate) context: &'a Context,
    pub(crate) op: &'static str,
    pub(crate) site: &'a str,
    pub(crate) provider: &'static str,
    pub(crate) start: Instant,
    pub(crate) call: &'a dyn AnyCall,
    pub(crate) output: Option<&'a Tensor>,
}

impl CallEvent<'_> {
    /// The op's name.
    pub fn op(&self) -> &'static str {
        self.op
    }

    /// The call site.
    pub fn site(&self) -> &str {
        self.site
    }

    /// The provider that ran it, or [`HOST_PROVIDER`](crate::HOST_PROVIDER).
    pub fn provider(&self) -> &'static str {
        self.provider
    }

    /// The forward pass, from 0. Set-up counts to the first.
    pub fn step(&self) -> u64 {
        self.context.steps()
    }

    /// When selection began.
    pub fn start(&self) -> Instant {
        self.start
    }

    /// The arguments with their types and shapes, on one line.
    pub fn arguments(&self) -> String {
        self.call.arguments()
    }

    /// Waits until the device has done the call, which a time for it needs.
    pub fn wait(&self) -> Result<()> {
        self.context.device()?.finish_step(self.output.as_slice())?;
        self.context.sync()
    }

    /// Runs the reference on the device's own input tensors, with the checkpoint's weights and the caches of `shadow`,
    /// and finds the element where the device is furthest from it. None of these transfers is counted.
    pub fn compare(&self, shadow: &mut ShadowKv) -> Result<Deviation> {
        self.call.replay(self.context, shadow)?.compare(self.context, self.output, shadow)
    }
}
