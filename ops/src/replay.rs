//! Records a step once and replays it, for a device that spends more time being told what to do than doing it.
//!
//! A device says which steps are alike with [`Device::bucket`], and captures one in [`Device::record`]. Its providers
//! read whatever changes from step to step through [`Call::step_input`]. The first step of a bucket runs eagerly, which
//! compiles its kernels and allocates its inputs, and is then recorded. Each later one rewrites those inputs and replays.
//!
//! A recording holds no intermediate tensor: the device keeps what it allocated for them, or keeps others off it.

use std::any::Any;
use std::marker::PhantomData;
use std::rc::Rc;

use crate::context::{ContextId, scoped};
use crate::erased::typed;
use crate::stats::Counts;
use crate::{Call, Context, Device, Error, Result, Step, Tensor};

/// The most recordings that a model keeps. The one that has gone unused for longest makes room.
pub const MAX_RECORDINGS: usize = 16;

/// A forward pass that a device has captured. Dropping it frees it.
pub trait Recording {
    /// Issues the same work again, on the same buffers.
    fn replay(&self) -> Result<()>;
}

/// A part of a step (tokens, positions, slots, a block table, a mask, the rows that need logits) in a buffer that keeps
/// its address. Values that are equal share one buffer within a step.
pub trait StepInput<D: Device>: PartialEq + 'static {
    /// The device's storage for it.
    type Buffer: 'static;

    /// Makes a buffer large enough for every step in the bucket of `step`.
    fn allocate(&self, call: &Call<'_, D>, step: &Step) -> Result<Self::Buffer>;

    /// Fills the buffer for `step`, and counts the bytes with [`Call::count_upload`].
    fn write(&self, call: &Call<'_, D>, step: &Step, buffer: &Self::Buffer) -> Result<()>;
}

pub(crate) trait AnyInput: Any {
    fn refresh(&self, context: &Context, step: &Step) -> Result<()>;
}

struct Input<D: Device, I: StepInput<D>> {
    owner: ContextId,
    input: I,
    buffer: Rc<I::Buffer>,
    device: PhantomData<D>,
}

impl<D: Device, I: StepInput<D>> AnyInput for Input<D, I> {
    fn refresh(&self, context: &Context, step: &Step) -> Result<()> {
        self.input.write(&Call { context, device: typed(context.device()?)? }, step, &self.buffer)
    }
}

impl<D: Device> Call<'_, D> {
    /// The buffer of `input`, which holds its values for `step`, and for each step that replays this one.
    pub fn step_input<I: StepInput<D>>(&self, step: &Step, input: I) -> Result<Rc<I::Buffer>> {
        let owner = self.context.id();
        for known in
            step.inputs.borrow().iter().filter_map(|known| (&**known as &dyn Any).downcast_ref::<Input<D, I>>())
        {
            if known.owner == owner && known.input == input {
                return Ok(known.buffer.clone());
            }
        }
        self.context.door()?;
        let buffer = Rc::new(input.allocate(self, step)?);
        input.write(self, step, &buffer)?;
        step.inputs.borrow_mut().push(Rc::new(Input { owner, input, buffer: buffer.clone(), device: PhantomData }));
        Ok(buffer)
    }
}

/// The device's bucket, the model's variant, and the numbers of rows, sequences and rows that need logits.
type Key = (u64, u64, [usize; 3]);

struct Recorded {
    recording: Box<dyn Recording>,
    inputs: Vec<Rc<dyn AnyInput>>,
    outputs: Vec<Tensor>,
    /// The selections and skips that a replay adds.
    counts: Vec<(Rc<Counts>, u64, u64)>,
}

/// The recordings of one model with one set of caches.
#[doc(hidden)]
#[derive(Default)]
pub struct Replayer {
    /// The last used comes last. `None` stands for steps that could not be recorded.
    known: Vec<(Key, Option<Recorded>)>,
}

impl Replayer {
    /// Has `pass` or a recording of it make the outputs of `step`, and gives them to `finish`. Steps of different
    /// `variant`s make different calls, and one with none is never recorded.
    pub fn run<T>(
        &mut self,
        context: &Context,
        step: &Step,
        variant: Option<u64>,
        pass: impl Fn() -> Result<Vec<Tensor>>,
        finish: impl FnOnce(&[Tensor]) -> Result<T>,
    ) -> Result<T> {
        let state = &context.0;
        let variant = variant.filter(|_| state.replays.get() && !context.is_observed());
        let Some((variant, bucket)) = variant.zip(context.device()?.bucket(step)) else { return finish(&pass()?) };
        let key = (bucket, variant, [step.rows(), step.sequences().len(), step.logit_rows().len()]);
        if let Some(index) = self.known.iter().position(|(known, _)| *known == key) {
            self.known[index..].rotate_left(1);
            return match self.known.last() {
                Some((_, Some(recorded))) => finish(recorded.replay(context, step)?),
                _ => finish(&pass()?),
            };
        }

        let lapses = || (state.refusals.get(), context.bytes_to_host());
        let before = lapses();
        let outputs = pass()?;
        let is_clean = lapses() == before;
        let finished = finish(&outputs)?;
        drop(outputs);
        if is_clean {
            if self.known.len() == MAX_RECORDINGS {
                self.known.remove(0);
            }
            let recorded = Recorded::new(context, step, pass).inspect_err(|error| {
                if state.warned.borrow_mut().insert(("replay", error.to_string())) {
                    tracing::warn!("a step cannot be recorded, so those like it run eagerly: {error}");
                }
            });
            self.known.push((key, recorded.ok()));
        }
        Ok(finished)
    }
}

impl Recorded {
    fn new(context: &Context, step: &Step, pass: impl Fn() -> Result<Vec<Tensor>>) -> Result<Self> {
        let state = &context.0;
        // What was derived in the eager pass must be derived again, inside the recording.
        step.derived.borrow_mut().clear();
        let all = state.sites.borrow().values().flat_map(|site| site.own()).collect::<Vec<_>>();
        let mut counts: Vec<_> = all.into_iter().map(|it| (it.selections.get(), it.skips.get(), it)).collect();
        let lapses = || (state.refusals.get(), state.door.bytes_to_device.get());
        let (before, mut outputs) = (lapses(), Vec::new());
        let mut capture = || scoped(&state.door.shut, true, &pass).map(|made| outputs = made);
        let recording = context.waiting(|| context.device()?.record(&mut capture));

        // The step has been counted once already.
        for (selections, skips, live) in &mut counts {
            *selections = live.selections.replace(*selections) - *selections;
            *skips = live.skips.replace(*skips) - *skips;
        }
        let recording = recording?;
        if lapses() != before {
            return Err(Error::device("a provider declined, or uploaded without a `StepInput`"));
        }
        let counts = counts.into_iter().map(|(selections, skips, live)| (live, selections, skips));
        let counts: Vec<_> = counts.filter(|(_, selections, skips)| selections + skips > 0).collect();
        if counts.is_empty() {
            return Err(Error::device("`Device::record` did not call the pass"));
        }
        Ok(Self { recording, inputs: step.inputs.borrow().clone(), outputs, counts })
    }

    fn replay(&self, context: &Context, step: &Step) -> Result<&[Tensor]> {
        context.doing(Some(format_args!("the replay of step {}", context.steps())), || {
            self.inputs.iter().try_for_each(|input| input.refresh(context, step))?;
            self.recording.replay()
        })?;
        for (live, selections, skips) in &self.counts {
            live.selections.update(|count| count + selections);
            live.skips.update(|count| count + skips);
        }
        context.0.replayed_steps.update(|count| count + 1);
        Ok(&self.outputs)
    }
}
