//! What a call reads and what it gives, for any op.

use std::any::Any;
use std::rc::Rc;

use crate::conformance::ShadowKv;
use crate::host::Access;
use crate::{CallEvent, Context, Host, HostTensor, HostWeight, Matmul, Op, PagedAttention, Result, Tensor};

/// Tells a tensor from every other that is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(usize);

impl TensorId {
    fn of(tensor: &Tensor) -> Self {
        Self(Rc::as_ptr(&tensor.storage).addr())
    }
}

/// What a call reads.
pub struct Operands {
    tensors: Vec<Tensor>,
    weights: Vec<HostWeight>,
}

/// Gives the operands of `O` without running its reference.
struct Shortcut<O: Op>(fn(&O::Args<'_>) -> Operands);

/// For the ops whose references are slow at a real size.
const SHORTCUTS: &[&dyn Any] = &[
    &Shortcut::<Matmul>(|args| Operands { tensors: vec![args.x.share()], weights: vec![args.weight.host().clone()] }),
    &Shortcut::<PagedAttention>(|args| Operands { tensors: vec![args.queries.share()], weights: Vec::new() }),
];

impl Operands {
    /// An op's arguments are opaque, but its reference asks for each by itself, and so lists them.
    pub(crate) fn of<O: Op>(context: &Context, args: &O::Args<'_>) -> Result<Self> {
        if let Some(Shortcut(operands)) = SHORTCUTS.iter().find_map(|any| any.downcast_ref::<Shortcut<O>>()) {
            return Ok(operands(args));
        }
        let mut unused = ShadowKv::default();
        let mut host = Host::new(context, Access::Check(&mut unused));
        O::reference(args, &mut host)?;
        Ok(Self { tensors: host.inputs.into_iter().map(|(tensor, _)| tensor).collect(), weights: host.weights })
    }

    /// The tensors.
    pub fn tensors(&self) -> impl Iterator<Item = TensorId> {
        self.tensors.iter().map(TensorId::of)
    }

    /// The weights, as the model gave them to the device.
    pub fn weights(&self) -> &[HostWeight] {
        &self.weights
    }
}

impl CallEvent<'_> {
    /// What it read.
    #[doc(hidden)]
    pub fn operands(&self) -> Result<Operands> {
        self.call.operands(self.context)
    }

    /// The tensor that it gave, with its values. The download is not counted.
    #[doc(hidden)]
    pub fn result(&self) -> Result<Option<(TensorId, HostTensor)>> {
        self.outputs
            .first()
            .map(|tensor| Ok((TensorId::of(tensor), self.context.download_uncounted(tensor)?)))
            .transpose()
    }
}
