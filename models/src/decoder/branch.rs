//! What a token mixer or an MLP must tell the decoder.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use opsel_ops::{KvCache, Result, Shape, Step, Tensor};

use super::Scope;
use crate::{KvSpec, OpCounts, RopeConfig};

/// A token mixer or an MLP, as its config describes it. It reads a row of the hidden size for each token, and gives one
/// back. The decoder puts the norms and the residual stream around it.
pub trait Branch: Any + Debug + Send + Sync {
    /// Its calls and its memory, from the config alone.
    fn needs(&self) -> Needs;

    /// Reads its weights, and returns its forward pass. The calls of that pass must depend on nothing but the step,
    /// since a device may replay them.
    fn load(&self, scope: &Scope<'_>) -> Result<Forward>;

    /// The calls that it makes beside those that it needs when the model is split over ranks, or `None` if it cannot be
    /// split. It then loads only its [share](crate::Loader::share), and every rank's forward pass gives the whole output.
    fn calls_when_split(&self) -> Option<OpCounts> {
        None
    }
}

/// The forward pass of a [`Branch`].
pub type Forward = Box<dyn Fn(&Tensor, &Pass<'_>) -> Result<Tensor>>;

/// What a branch may read besides its input.
#[non_exhaustive]
pub struct Pass<'a> {
    /// The tokens, their positions, and where their sequences are kept.
    pub step: &'a Step,
    /// The caches of the whole model. [`Scope::kv_layer`] gives the index of the branch's own.
    pub caches: &'a [KvCache],
    /// The residual stream, before the branch's norm.
    pub stream: &'a Tensor,
    pub(super) layer_inputs: Option<&'a Tensor>,
}

/// What a [`Branch`] declares.
#[derive(Clone, Debug)]
pub struct Needs {
    pub(super) op_counts: OpCounts,
    pub(super) kv: Option<KvSpec>,
    pub(super) states: Vec<Shape>,
    pub(super) rope: Option<(RopeConfig, usize)>,
}

impl Needs {
    /// A branch that makes these calls and remembers nothing.
    pub fn new(op_counts: OpCounts) -> Self {
        Self { op_counts, kv: None, states: Vec::new(), rope: None }
    }

    /// Adds more calls.
    pub fn and(self, op_counts: OpCounts) -> Self {
        Self { op_counts: self.op_counts.and(op_counts), ..self }
    }

    /// Gives it a cache of keys and values.
    pub fn with_kv(self, kv: KvSpec) -> Self {
        Self { kv: Some(kv), ..self }
    }

    /// Gives it one more state of this shape for each sequence. [`Scope::state`] numbers them in this order.
    pub fn with_state(mut self, shape: Shape) -> Self {
        self.states.push(shape);
        self
    }

    /// Declares that it turns `rotations` tensors in a pass. The decoder counts those calls, since layers share a table.
    pub fn with_rope(self, rope: &RopeConfig, rotations: usize) -> Self {
        Self { rope: Some((rope.clone(), rotations)), ..self }
    }
}

/// A layer's token mixer and its MLP.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub(super) branches: [AnyBranch; 2],
}

impl Layer {
    /// Two configs mean the same model when their branches are equal, so a branch keeps all that changes its result.
    pub fn new(mixer: impl Branch + PartialEq, mlp: impl Branch + PartialEq) -> Self {
        Self { branches: [AnyBranch::new(mixer), AnyBranch::new(mlp)] }
    }
}

#[derive(Clone, Debug)]
pub(super) struct AnyBranch {
    pub branch: Arc<dyn Branch>,
    equals: fn(&dyn Any, &dyn Any) -> bool,
}

impl AnyBranch {
    fn new<B: Branch + PartialEq>(branch: B) -> Self {
        Self { branch: Arc::new(branch), equals: |a, b| a.downcast_ref::<B>() == b.downcast_ref::<B>() }
    }
}

impl PartialEq for AnyBranch {
    fn eq(&self, other: &Self) -> bool {
        (self.equals)(&*self.branch, &*other.branch)
    }
}

// A description is only ever read, and a trait object would take these away from `Decoder`.
impl std::panic::UnwindSafe for AnyBranch {}
impl std::panic::RefUnwindSafe for AnyBranch {}
