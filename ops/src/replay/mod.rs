//! Records a step once and replays it, for a device that spends more time being told what to do than doing it.
//!
//! A device says which steps are alike with [`Device::bucket`], and captures one in [`Device::record`]. Its providers
//! read whatever changes from step to step through [`Call::step_input`]. The first step of a bucket runs eagerly, which
//! compiles its kernels and allocates its inputs, and is then recorded. Each later one rewrites those inputs and replays.
//!
//! A recording holds no intermediate tensor: the device keeps what it allocated for them, or keeps others off it.

pub(crate) mod replayer;

use std::any::Any;
use std::marker::PhantomData;
use std::rc::Rc;

use crate::context::ContextId;
use crate::erased::typed;
use crate::{Call, Context, Device, Result, Step};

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
