//! The one hook that timing, tracing and diff hang on.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use crate::conformance::Expected;
use crate::host::Access;
use crate::monitor::{Monitor, Span};
use crate::unstable::{Archive, Rehearser, Saver, ShadowKv};
use crate::{Context, Cost, Error, Host, HostTensor, Op, Result, Tensor};

/// Sees each call of a context just after it ran. See [`Context::observe`].
pub trait Observer {
    /// Looks at one call. An error ends the call, and so the run.
    fn observe(&self, call: &CallEvent<'_>) -> Result<()>;

    /// Outputs for the model to go on with, in place of the call's own. This is [unstable](crate::unstable).
    fn substitute(&self, _call: &CallEvent<'_>) -> Result<Option<Vec<HostTensor>>> {
        Ok(None)
    }

    /// Lets it see each call before it runs, too. This is as [unstable](crate::unstable) as what it returns.
    fn rehearser(&self) -> Option<&dyn Rehearser> {
        None
    }
}

#[derive(Default)]
pub(crate) struct Watch {
    /// Whether there is an observer or a monitor: all that an unwatched call reads.
    pub(crate) is_on: Cell<bool>,
    pub(crate) observers: RefCell<Vec<Rc<dyn Observer>>>,
    is_taken: Cell<bool>,
    pub(crate) monitor: OnceCell<Rc<dyn Monitor>>,
}

impl Watch {
    pub(crate) fn replace(&self, observers: Vec<Rc<dyn Observer>>) -> Vec<Rc<dyn Observer>> {
        self.is_on.set(!observers.is_empty() || self.monitor.get().is_some());
        self.observers.replace(observers)
    }

    pub(crate) fn during<T>(&self, span: Span<'_>, work: impl FnOnce() -> T) -> T {
        let monitor = self.monitor.get().inspect(|monitor| monitor.enter(span));
        let _leave = monitor.map(|monitor| scopeguard::guard((), |()| monitor.leave()));
        work()
    }
}

impl Context {
    /// Shows every later call to `observers`, in order, which makes every step eager. A context takes them once.
    pub fn observe(&self, observers: Vec<Rc<dyn Observer>>) -> Result<()> {
        if self.0.watch.is_taken.replace(true) {
            return Err(Error::input("this context already has its observers"));
        }
        self.0.watch.replace(observers);
        Ok(())
    }
}

/// A call's arguments without their op's type, so that what works on them is compiled once and not for each op.
pub(crate) trait AnyCall {
    fn arguments(&self) -> String;
    fn cost(&self, context: &Context) -> Result<Cost>;
    fn expected(&self, context: &Context, shadow: &mut ShadowKv) -> Result<Expected>;
    fn save(&self, to: &mut Saver<'_>) -> Result<()>;
}

pub(crate) struct TypedCall<'r, 'a, O: Op> {
    pub(crate) args: &'r O::Args<'a>,
}

impl<O: Op> AnyCall for TypedCall<'_, '_, O> {
    fn arguments(&self) -> String {
        // The name of the arguments' type says nothing that the op's name does not.
        let text = format!("{:?}", self.args);
        let fields = text.split_once(" { ").and_then(|(_, rest)| rest.strip_suffix(" }"));
        fields.unwrap_or(&text).to_owned()
    }

    fn cost(&self, context: &Context) -> Result<Cost> {
        O::cost(self.args, &mut Host::new(context, Access::Check(&mut ShadowKv::default())))
    }

    fn expected(&self, context: &Context, shadow: &mut ShadowKv) -> Result<Expected> {
        Expected::of::<O>(context, self.args, shadow)
    }

    fn save(&self, to: &mut Saver<'_>) -> Result<()> {
        O::save(self.args, to)
    }
}

impl dyn AnyCall + '_ {
    pub(crate) fn archive(&self, context: &Context, outputs: &[&Tensor], shadow: &mut ShadowKv) -> Result<Archive> {
        shadow.undo();
        Archive::of(context, self, &self.expected(context, shadow)?, Some(outputs), shadow)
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
    pub(crate) outputs: &'a [&'a Tensor],
}

impl CallEvent<'_> {
    /// Shows it to the observers. Returns the outputs that one of them puts in place of its own.
    pub(crate) fn show(&self) -> Result<Option<Vec<HostTensor>>> {
        let observers = self.context.0.watch.observers.borrow().clone();
        observers.iter().try_for_each(|observer| observer.observe(self))?;
        observers.iter().find_map(|observer| observer.substitute(self).transpose()).transpose()
    }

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
        self.context.waiting(|| self.context.device()?.finish_step(self.outputs))?;
        self.context.sync()
    }

    /// The values of the call's outputs. These transfers are not counted.
    pub fn outputs(&self) -> Result<Vec<HostTensor>> {
        self.outputs.iter().map(|tensor| self.context.download_uncounted(tensor)).collect()
    }
}
