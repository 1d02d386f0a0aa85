//! Decides when a step is recorded or replayed, and keeps the recordings.

use std::rc::Rc;

use super::{AnyInput, MAX_RECORDINGS, Recording};
use crate::context::scoped;
use crate::monitor::Held;
use crate::stats::Counts;
use crate::unstable::InspectContext;
use crate::{Context, Error, Result, Step, Tensor};

/// The device's bucket, the model's variant, and the numbers of rows, sequences and rows that need logits.
type Key = (u64, u64, [usize; 3]);

struct Recorded {
    recording: Held<Box<dyn Recording>>,
    inputs: Held<Vec<Rc<dyn AnyInput>>>,
    outputs: Vec<Tensor>,
    /// The selections and skips that a replay adds.
    counts: Vec<(Rc<Counts>, u64, u64)>,
}

/// The recordings of one model with one set of caches.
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
        let recording = Held::new(recording?);
        if lapses() != before {
            return Err(Error::device("a provider declined, or uploaded without a `StepInput`"));
        }
        let counts = counts.into_iter().map(|(selections, skips, live)| (live, selections, skips));
        let counts: Vec<_> = counts.filter(|(_, selections, skips)| selections + skips > 0).collect();
        if counts.is_empty() {
            return Err(Error::device("`Device::record` did not call the pass"));
        }
        Ok(Self { recording, inputs: Held::new(step.inputs.borrow().clone()), outputs, counts })
    }

    fn replay(&self, context: &Context, step: &Step) -> Result<&[Tensor]> {
        context.doing(format_args!("the replay of step {}", context.steps()), || {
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
