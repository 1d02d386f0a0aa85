//! Runs forward passes: the part of the engine that is on the device.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use opsel_ops::unstable::{InspectContext, Replayer};
use opsel_ops::{
    Context, Error, GreedyArgmax, GreedyArgmaxArgs, HostTensor, KvCache, Result, RopeCosSinCache, Shape, Site, Tensor,
};

use super::memory::Place;
use super::plan::Plan;
use super::ranks::Part;
use super::scheduler::Pass;
use super::{EngineOptions, Usage};
use crate::{Checkpoint, LayerState, Loader, Model, Rope, Share};

/// A model whose weights are on the device, and whose caches and tables have no size yet.
pub(super) struct Loaded {
    model: Box<dyn Model>,
    ropes: Vec<Rope>,
    states: Vec<LayerState>,
}

impl Loaded {
    /// `proceed` is asked before each weight.
    pub fn new(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        share: Share,
        proceed: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let loader = Loader::new(context, checkpoint, options.rope, proceed).with_share(share);
        let (model, (ropes, states)) = (checkpoint.definition().load(&loader)?, loader.into_unsized());
        Ok(Self { model, ropes, states })
    }
}

pub(super) struct Runner {
    /// First, so that what a recording points to outlives it.
    replayer: Replayer,
    loaded: Loaded,
    caches: Vec<KvCache>,
    argmax: Site<GreedyArgmax>,
    /// With the engine's own calls among its counts.
    pub part: Part,
    /// Only the counts of passes.
    pub usage: Usage,
    /// Last, so that the device outlives what is on it.
    pub context: Context,
}

/// What a pass sends to the host, with a row for each token that needs logits.
#[derive(Default)]
pub(super) struct PassOutput {
    pub argmax: Vec<u32>,
    pub logits: Option<HostTensor>,
}

impl Runner {
    pub fn load(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        part: Part,
        plan: &Plan,
    ) -> Result<Self> {
        let loaded = Loaded::new(context, checkpoint, options, part.share, &|| Ok(()))?;
        Self::new(context, options, part, plan, loaded)
    }

    pub fn new(
        context: &Context,
        options: &EngineOptions,
        mut part: Part,
        plan: &Plan,
        loaded: Loaded,
    ) -> Result<Self> {
        loaded.ropes.iter().try_for_each(|rope| rope.build_tables(plan.positions))?;
        let second_tables = loaded.ropes.iter().filter(|rope| rope.has_second_table(plan.positions)).count();
        let spec = &mut part.spec;
        let own_calls =
            spec.op_counts.clone().per_logits_pass::<GreedyArgmax>(1).at_set_up::<RopeCosSinCache>(second_tables);
        spec.op_counts = own_calls.only_on(options.rope);

        for (state, &shape) in loaded.states.iter().zip(&spec.state_layers) {
            state.fill(context.state_cache(plan.layout.state_slots, shape)?);
        }
        let caches = spec.kv_layers.iter().zip(&plan.group_of_layer).map(|(layer, &group)| {
            let (dtype, blocks) = (layer.dtype(context, options.f32_kv), plan.layout.groups[group].1);
            context.kv_cache(dtype, blocks, layer.kv_heads, layer.head_dim, group)
        });
        let (caches, argmax) = (caches.collect::<Result<_>>()?, context.site("argmax")?);
        let (replayer, usage) = Default::default();
        Ok(Self { replayer, loaded, caches, argmax, part, usage, context: context.clone() })
    }

    /// The lengths past which a sequence turns by other frequencies, in order.
    pub fn rope_switches(&self) -> Vec<usize> {
        Rope::switches(&self.loaded.ropes)
    }

    /// With `needs_logits` those come to the host, whether or not the pass's sequences need them.
    pub fn run(&mut self, &Pass { ref step, rope_switch, .. }: &Pass, needs_logits: bool) -> Result<PassOutput> {
        let Self { replayer, loaded: Loaded { model, ropes, .. }, caches, argmax, part, usage, context } = self;
        ropes.iter().for_each(|rope| rope.turn_as_past(rope_switch));
        let forward = || {
            let (logits, rows) = (model.forward(step, caches)?, step.logit_rows().len());
            let (found, expected) = (logits.as_ref().map(|x| x.shape()), Shape::new(rows, part.tokens.len()));
            if found != (rows > 0).then_some(expected) {
                let found = found.map_or("none".to_owned(), |shape| shape.to_string());
                return Err(Error::input(format!("the model's logits are {found}, but the step asks for {expected}")));
            }
            logits.map_or(Ok(Vec::new()), |logits| Ok(vec![argmax.call(GreedyArgmaxArgs::new(&logits))?, logits]))
        };
        let finish = |outputs: &[Tensor]| {
            usage.forward_passes += 1;
            let [ids, logits] = outputs else {
                return context.finish_step(&[]).map(|()| PassOutput::default());
            };
            usage.logits_passes += 1;
            let outputs = &[ids, logits][..1 + usize::from(needs_logits)];
            context.finish_step(outputs)?;
            usage.bytes_requested += outputs.iter().map(|tensor| tensor.size_in_bytes()).sum::<u64>();
            let argmax = context.download(ids)?.ids()?;
            Ok(PassOutput { argmax, logits: needs_logits.then(|| context.download(logits)).transpose()? })
        };
        // A recording holds the table or the frequencies that it was made with.
        let with_switch = |key| BuildHasherDefault::<DefaultHasher>::default().hash_one((key, rope_switch));
        replayer.run(context, step, model.replay_key(step).map(with_switch), forward, finish)
    }

    /// Fills a place with zeros in every layer.
    pub fn clear(&self, place: Place) -> Result<()> {
        match place {
            Place::Block { group, block } => {
                let mut caches = self.caches.iter().filter(|cache| cache.group() == group);
                caches.try_for_each(|cache| self.context.clear_block(cache, block))
            }
            Place::Slot(slot) => {
                self.loaded.states.iter().try_for_each(|state| self.context.clear_slot(state.cache()?, slot))
            }
        }
    }
}
