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
pub const MAKING_INPUTS: &str = "making inputs with ";

/// Where a round's inputs come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Feed {
    Upload,
    /// `x + 0`.
    Add,
    /// Every row, in order.
    Gather,
    /// `x · I`. The others may copy an upload's clean padding along, and a product seldom does.
    Product,
}

/// Wider rows are gathered, since the identity would be large.
const WIDEST_PRODUCT: usize = 256;

impl Feed {
    /// One for each round. An op that does not wait cannot overtake itself, so others make its inputs.
    pub(super) fn order(op: &str) -> [Self; 3] {
        match op {
            Add::NAME => [Self::Upload, Self::Gather, Self::Product],
            Matmul::NAME => [Self::Upload, Self::Add, Self::Gather],
            _ => [Self::Upload, Self::Add, Self::Product],
        }
    }

    /// The op that copies a tensor of this shape.
    fn op(self, shape: Shape) -> &'static str {
        match self {
            Self::Add => Add::NAME,
            Self::Product if shape.cols() <= WIDEST_PRODUCT => Matmul::NAME,
            _ => GatherRows::NAME,
        }
    }
}

/// What a kernel needs to copy one tensor.
enum Copy {
    Add(Tensor, Tensor),
    Gather(Tensor),
    Product(Tensor, Weight),
}

impl Copy {
    fn shape(&self) -> Shape {
        let (Self::Add(source, _) | Self::Gather(source) | Self::Product(source, _)) = self;
        source.shape
    }
}

pub(super) struct Feeder<'a> {
    context: &'a Context,
    feed: Feed,
    distrusted: &'a [String],
    /// A product that keeps the device's queue busy, once it has been looked for.
    ballast: Option<Option<(Tensor, Weight)>>,
    /// What was copied for the last call.
    made: Vec<Copy>,
}

impl<'a> Feeder<'a> {
    pub(super) fn new(context: &'a Context, feed: Feed, distrusted: &'a [String]) -> Self {
        Self { context, feed, distrusted, ballast: None, made: Vec::new() }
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
        let made = copies.iter().map(|(_, copy)| TensorSpec::floats(copy.shape()));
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
        self.made = copies.into_iter().map(|(_, copy)| copy).chain(decoys).collect();
        Ok(Some(alive))
    }

    /// A way to copy `source` that has just been seen to work.
    fn copy_of(&self, source: &Tensor) -> Option<Copy> {
        if self.feed == Feed::Upload || !source.dtype.is_float() || source.shape.elements() > SMALL {
            return None;
        }
        let context = self.context;
        self.try_out(self.feed.op(source.shape), || {
            let (copy, values) = (self.copy(source)?, context.download_uncounted(source)?);
            memory::soil(context, &[TensorSpec::floats(source.shape)])?;
            let made = self.make(&copy)?;
            context.device()?.finish_step(&[&made])?;
            Ok((context.download_uncounted(&made)?.floats() == values.floats()).then_some(copy))
        })
    }

    fn copy(&self, source: &Tensor) -> Result<Copy> {
        let (source, shape) = (source.share(), source.shape);
        Ok(match self.feed.op(shape) {
            Add::NAME => Copy::Add(source, self.filled(shape, 0.0)?),
            GatherRows::NAME => Copy::Gather(source),
            _ => Copy::Product(source, self.identity(Shape::new(shape.cols(), shape.cols()))?),
        })
    }

    fn identity(&self, shape: Shape) -> Result<Weight> {
        let values = (0..shape.elements()).map(|index| f32::from(index % (shape.cols() + 1) == 0));
        let weight = HostWeight::Dense(HostTensor::from_floats(shape, DType::BF16, values)?);
        self.context.prepared(weight, WeightRole::Matmul)
    }

    fn filled(&self, shape: Shape, value: f32) -> Result<Tensor> {
        self.context.upload_uncounted(&HostTensor::from_f32(shape, vec![value; shape.elements()])?)
    }

    fn find_ballast(&self) -> Option<(Tensor, Weight)> {
        let context = self.context;
        if context.info().platform == Platform::Simulator {
            return None;
        }
        self.try_out(Matmul::NAME, || {
            let (x, weight) = (self.filled(Shape::new(16, 256), 1.0)?, self.identity(Shape::new(160, 256))?);
            let made = self.run::<Matmul>(MatmulArgs::new(&x, &weight))?;
            context.device()?.finish_step(&[&made])?;
            context.sync().map(|()| Some((x, weight)))
        })
    }

    /// The logits that the device's own product makes of `x` and `weight`, unless that fails.
    pub(super) fn logits(&self, x: &HostTensor, weight: HostWeight) -> Option<Tensor> {
        let context = self.context;
        self.try_out(Matmul::NAME, || {
            let (x, weight) = (context.upload_uncounted(x)?, context.prepared(weight, WeightRole::Matmul)?);
            let made = self.run::<Matmul>(MatmulArgs::new(&x, &weight).for_logits())?;
            context.device()?.finish_step(&[&made])?;
            let staged = Tensor::staged(context, context.download_uncounted(&made)?);
            staged.as_staged().map(|staged| staged.placed.set(made));
            Ok(Some(staged))
        })
    }

    /// Whether the kernels that ran for the last call stay inside their outputs. If not, that call's failure may be
    /// theirs. So many outputs are made that some lie before a guard, in whatever order a pool hands out its buffers.
    pub(super) fn is_innocent(&self) -> bool {
        const OUTPUTS: usize = 16;
        let stays_inside = |op, shape, make: &dyn Fn() -> Result<Tensor>| {
            let check = || {
                let fence = Fence::with_holes(self.context, &[TensorSpec::floats(shape)], OUTPUTS)?;
                let made = (0..OUTPUTS).map(|_| make()).collect::<Result<Vec<_>>>()?;
                self.context.device()?.finish_step(&made.iter().collect::<Vec<_>>())?;
                Ok(fence.is_intact(self.context)?.then_some(()))
            };
            self.try_out(op, check).is_some()
        };
        let copies = self.made.iter().map(Copy::shape).all(|shape| {
            let copy = self.filled(shape, 1.0).and_then(|source| self.copy(&source));
            copy.is_ok_and(|copy| stays_inside(self.feed.op(shape), shape, &|| self.make(&copy)))
        });
        let product = |(x, weight): &(Tensor, Weight)| {
            let shape = Shape::new(x.rows(), weight.shape.rows());
            stays_inside(Matmul::NAME, shape, &|| self.run::<Matmul>(MatmulArgs::new(x, weight)))
        };
        copies && self.ballast.iter().flatten().all(product)
    }

    /// A faulty kernel makes no inputs, or its fault would be blamed on the op that reads them.
    fn try_out<T>(&self, op: &str, work: impl FnOnce() -> Result<Option<T>>) -> Option<T> {
        let has_provider =
            self.context.0.providers.iter().any(|(entry, why_not)| entry.op() == op && why_not.is_none());
        if !has_provider || self.distrusted.iter().any(|name| name == op) {
            return None;
        }
        let found = self.context.doing(format_args!("{MAKING_INPUTS}{op}"), || without_panic(work));
        self.context.doing(format_args!("the case's set-up"), || found.ok().flatten())
    }

    fn make(&self, copy: &Copy) -> Result<Tensor> {
        match copy {
            Copy::Add(x, zeros) => self.run::<Add>(AddArgs::new(x, zeros)),
            Copy::Gather(x) => self.run::<GatherRows>(GatherRowsArgs::new(x, &Vec::from_iter(0..x.rows() as u32))),
            Copy::Product(x, identity) => self.run::<Matmul>(MatmulArgs::new(x, identity)),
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
