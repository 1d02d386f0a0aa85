//! What a call reads and what it gives, for any op.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;

use crate::conformance::ShadowKv;
use crate::extended::{ExpertMatmul, ExpertMatmulArgs};
use crate::fused::{Angles, GatedProjection, Projections, RotateAndCache, RotateAndCacheArgs};
use crate::host::Access;
use crate::{
    CallEvent, Context, Host, HostWeight, KvCache, Matmul, Op, PagedAttention, PagedAttentionArgs, ReshapeAndCache,
    Result, Tensor, Weight,
};

/// Tells a tensor from every other that is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(usize);

impl TensorId {
    /// That of `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        Self(Rc::as_ptr(&tensor.storage).addr())
    }
}

/// What a call reads, and the work that it takes.
#[derive(Default)]
pub struct Operands {
    /// The tensors.
    pub tensors: Vec<Tensor>,
    /// The weights, as the model gave them to the device.
    pub weights: Vec<HostWeight>,
    /// The bytes of keys and values that it must read or write.
    pub kv_bytes: u64,
    /// The multiplications and additions of its matrix products. Other arithmetic is not counted.
    pub flops: u64,
}

/// Gives the operands of `O` without running its reference.
struct Known<O: Op>(fn(&Context, &O::Args<'_>) -> Result<Operands>);

/// The ops that multiply matrices or use a cache. Their references are slow at a real size, and do not tell their work.
const KNOWN: &[&dyn Any] = &[
    &Known::<Matmul>(|_, args| Ok(products(args.x, &[args.weight]))),
    &Known::<Projections>(|_, args| Ok(products(args.x, args.weights))),
    &Known::<GatedProjection>(|_, args| Ok(products(args.x, &[args.gate, args.up]))),
    &Known::<ExpertMatmul>(experts),
    &Known::<PagedAttention>(|_, args| Ok(attention(args))),
    &Known::<ReshapeAndCache>(|_, args| Ok(store(args.keys, args.values, args.cache))),
    &Known::<RotateAndCache>(|_, args| Ok(rotate_and_store(args))),
];

impl Operands {
    /// Any other op's arguments are opaque, but its reference asks for each by itself, and so lists them.
    pub(crate) fn of<O: Op>(context: &Context, args: &O::Args<'_>) -> Result<Self> {
        if let Some(Known(operands)) = KNOWN.iter().find_map(|any| any.downcast_ref::<Known<O>>()) {
            return operands(context, args);
        }
        let mut unused = ShadowKv::default();
        let mut host = Host::new(context, Access::Check(&mut unused));
        O::reference(args, &mut host)?;
        Ok(Self { tensors: host.inputs, weights: host.weights, ..Self::default() })
    }
}

fn products(x: &Tensor, weights: &[&Weight]) -> Operands {
    Operands {
        tensors: vec![x.share()],
        weights: weights.iter().map(|weight| weight.host().clone()).collect(),
        kv_bytes: 0,
        flops: weights.iter().map(|weight| 2 * x.rows() as u64 * weight.shape().elements() as u64).sum(),
    }
}

fn experts(context: &Context, args: &ExpertMatmulArgs<'_>) -> Result<Operands> {
    let chosen = BTreeSet::from_iter(context.download_uncounted(args.ids)?.ids()?);
    let weights: Vec<_> = chosen.iter().filter_map(|&id| args.experts.get(id as usize)).collect();
    let flops = 2 * args.ids.shape().elements() as u64 * args.expert_shape().elements() as u64;
    Ok(Operands { flops, ..products(args.x, &weights) })
}

fn attention(args: &PagedAttentionArgs<'_>) -> Operands {
    let spans = args.step.sequences().iter().map(|sequence| sequence.positions());
    let keys: usize = spans.map(|span| span.end - args.visible(span.start).start).sum();
    let scores: u64 = args.step.positions().iter().map(|&position| args.visible(position as usize).len() as u64).sum();
    let flops = 4 * scores * args.queries.cols() as u64;
    Operands { tensors: vec![args.queries.share()], weights: Vec::new(), kv_bytes: kv_bytes(args.cache, keys), flops }
}

fn store(keys: &Tensor, values: &Tensor, cache: &KvCache) -> Operands {
    let tensors = vec![keys.share(), values.share()];
    Operands { tensors, kv_bytes: kv_bytes(cache, keys.rows()), ..Operands::default() }
}

fn rotate_and_store(args: &RotateAndCacheArgs<'_>) -> Operands {
    let mut operands = store(args.keys, args.values, args.cache);
    operands.tensors.insert(0, args.queries.share());
    if let Angles::Table(table) = args.angles {
        operands.tensors.push(table.share());
    }
    operands.weights.extend(args.norms.into_iter().flat_map(|(q, k)| [q.host().clone(), k.host().clone()]));
    operands
}

fn kv_bytes(cache: &KvCache, tokens: usize) -> u64 {
    (2 * tokens * cache.layout().width() * cache.layout().dtype.size()) as u64
}

impl CallEvent<'_> {
    /// What it read.
    #[doc(hidden)]
    pub fn operands(&self) -> Result<Operands> {
        self.call.operands(self.context)
    }

    /// The identities of the tensors that [`CallEvent::outputs`] gives the values of.
    #[doc(hidden)]
    pub fn output_ids(&self) -> impl Iterator<Item = TensorId> {
        self.outputs.iter().map(|tensor| TensorId::of(tensor))
    }
}
