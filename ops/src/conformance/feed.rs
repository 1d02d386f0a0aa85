//! Has the device's own kernels make a call's inputs, as they do in a model: in reused memory, and just in time.

use std::any::Any;

use super::case::without_panic;
use super::memory::{self, Fence, SMALL};
use crate::selector::Candidate;
use crate::tensor::Staged;
use crate::{
    Add, AddArgs, Context, DType, Error, GatherRows, GatherRowsArgs, HostTensor, HostWeight, Matmul, MatmulArgs, Op,
    Platform, Result, Shape, Tensor, TensorSpec, Weight, WeightRole,
};

/// Starts what a monitor is told while a kernel is tried as a maker of inputs. The op's name follows.
#[doc(hidden)]
pub const MAKING_INPUTS: &str = "making inputs with ";

/// Where a round's inputs come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Feed {
    Upload,
    /// `x + 0`.
    Add,
    /// Every row, in order.
    Gather,
}

impl Feed {
    /// One for each round. An op that does not wait cannot overtake itself, so another comes first.
    pub(super) fn order(op: &str) -> [Self; 3] {
        if op == Add::NAME { [Self::Upload, Self::Gather, Self::Add] } else { [Self::Upload, Self::Add, Self::Gather] }
    }
}

/// What a kernel needs to copy one tensor.
struct Copy {
    source: Tensor,
    zeros: Option<Tensor>,
}

pub(super) struct Feeder<'a> {
    context: &'a Context,
    feed: Feed,
    distrusted: &'a [String],
    /// A product that keeps the device's queue busy, once it has been looked for.
    ballast: Option<Option<(Tensor, Weight)>>,
}

impl<'a> Feeder<'a> {
    pub(super) fn new(context: &'a Context, feed: Feed, distrusted: &'a [String]) -> Self {
        Self { context, feed, distrusted, ballast: None }
    }

    /// Places each input, given with its upload. When kernels make any of them, those are still in flight, and this
    /// returns what must live until the call is done.
    pub(super) fn feed(
        &mut self,
        inputs: &[(&Staged, &Tensor)],
        outputs: &[TensorSpec],
    ) -> Result<Option<Vec<Tensor>>> {
        let (mut copies, mut decoys) = (Vec::new(), Vec::new());
        for &(staged, upload) in inputs {
            match self.copy_of(upload) {
                Some(copy) => copies.push((staged, copy)),
                None => drop(staged.placed.set(upload.share())),
            }
        }
        for &spec in outputs.iter().filter(|spec| self.feed != Feed::Upload && spec.shape.elements() <= SMALL) {
            decoys.extend(self.copy_of(&self.context.upload_uncounted(&memory::dirt(spec)?)?));
        }
        if copies.is_empty() && decoys.is_empty() {
            return Ok(None);
        }
        if self.ballast.is_none() {
            self.ballast = Some(self.find_ballast());
        }
        let made = copies.iter().map(|(_, copy)| TensorSpec::floats(copy.source.shape));
        memory::soil(self.context, &made.chain(outputs.iter().copied()).collect::<Vec<_>>())?;

        self.context.device()?.stall()?;
        let mut alive = Vec::new();
        for (x, weight) in self.ballast.iter().flatten().cycle().take(4) {
            alive.push(self.run::<Matmul>(MatmulArgs::new(x, weight))?);
        }
        for (staged, copy) in &copies {
            drop(staged.placed.set(self.make(copy)?));
        }
        // Freed with a write still queued, these are where the outputs will go.
        drop(decoys.iter().map(|decoy| self.make(decoy)).collect::<Result<Vec<_>>>()?);
        let operands = copies.into_iter().map(|(_, copy)| copy).chain(decoys);
        alive.extend(operands.flat_map(|copy| [Some(copy.source), copy.zeros]).flatten());
        Ok(Some(alive))
    }

    /// A way to copy `source` that has just been seen to work.
    fn copy_of(&self, source: &Tensor) -> Option<Copy> {
        if self.feed == Feed::Upload || !source.dtype.is_float() || source.shape.elements() > SMALL {
            return None;
        }
        let (context, shape) = (self.context, source.shape);
        self.try_out(if self.feed == Feed::Add { Add::NAME } else { GatherRows::NAME }, || {
            let zeros = || context.upload_uncounted(&HostTensor::from_f32(shape, vec![0.0; shape.elements()])?);
            let copy = Copy { source: source.share(), zeros: (self.feed == Feed::Add).then(zeros).transpose()? };
            let (values, fence) =
                (context.download_uncounted(source)?, Fence::around(context, &[TensorSpec::floats(shape)])?);
            let made = self.make(&copy)?;
            context.device()?.finish_step(&[&made])?;
            let is_right =
                context.download_uncounted(&made)?.floats() == values.floats() && fence.is_intact(context)?;
            Ok(is_right.then_some(copy))
        })
    }

    fn find_ballast(&self) -> Option<(Tensor, Weight)> {
        let context = self.context;
        if context.info().platform == Platform::Simulator {
            return None;
        }
        self.try_out(Matmul::NAME, || {
            let ones = |shape: Shape, dtype| HostTensor::from_floats(shape, dtype, vec![1.0; shape.elements()]);
            let x = context.upload_uncounted(&ones(Shape::new(16, 256), DType::F32)?)?;
            let weight =
                context.prepared(HostWeight::Dense(ones(Shape::new(160, 256), DType::BF16)?), WeightRole::Matmul)?;
            let fence = Fence::around(context, &[TensorSpec::floats(Shape::new(16, 160))])?;
            let made = self.run::<Matmul>(MatmulArgs::new(&x, &weight))?;
            context.device()?.finish_step(&[&made])?;
            context.sync()?;
            Ok(fence.is_intact(context)?.then_some((x, weight)))
        })
    }

    /// A faulty kernel makes no inputs, or its fault would be blamed on the op that reads them.
    fn try_out<T>(&self, op: &str, work: impl FnOnce() -> Result<Option<T>>) -> Option<T> {
        let has_provider =
            self.context.0.providers.iter().any(|(entry, why_not)| entry.op() == op && why_not.is_none());
        if !has_provider || self.distrusted.iter().any(|name| name == op) {
            return None;
        }
        let found = self.context.doing(Some(format_args!("{MAKING_INPUTS}{op}")), || without_panic(work));
        self.context.doing(Some(format_args!("the case's set-up")), || found.ok().flatten())
    }

    fn make(&self, Copy { source, zeros }: &Copy) -> Result<Tensor> {
        match zeros {
            Some(zeros) => self.run::<Add>(AddArgs::new(source, zeros)),
            None => self.run::<GatherRows>(GatherRowsArgs::new(source, &(0..source.rows() as u32).collect::<Vec<_>>())),
        }
    }

    /// Runs the provider that the selector would pick, uncounted.
    fn run<O: Op<Output = Tensor>>(&self, args: O::Args<'_>) -> Result<Tensor> {
        let (device, candidates) = (self.context.device()? as &dyn Any, Candidate::<O>::all(self.context)?);
        let candidate = candidates.iter().find(|candidate| (candidate.accepts)(device, &args).is_ok());
        let candidate = candidate.ok_or_else(|| Error::device(format!("{} declined to make an input", O::NAME)))?;
        let spec = O::validate(&args)?;
        self.context.waiting(|| (candidate.run)(self.context, &args, &spec, &|cause| cause))
    }
}
