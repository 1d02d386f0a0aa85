//! Sizes the pools and the RoPE tables from a capacity, and refuses what cannot fit.

use opsel_ops::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use super::memory::{Layout, Paging};
use super::ranks::Part;
use super::scheduler::Policy;
use super::{EngineOptions, Request};
use crate::{Checkpoint, Loader, ModelSpec, RopePath};

/// By default a pool holds this many sequences of the greatest length, if they fit this share of the memory that is left.
const DEFAULT_SEQUENCES: usize = 16;
const DEFAULT_SHARE: f64 = 0.25;

/// How much an [`Engine`](crate::Engine) can hold. A slice of requests converts to just enough for them.
#[derive(Clone, Copy, Debug)]
pub struct Capacity<'a> {
    need: Need<'a>,
    kv_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Need<'a> {
    Positions(usize),
    Work(&'a [Request]),
}

impl Capacity<'_> {
    /// For any requests of up to `positions` tokens, or of as many as the model has if that is less.
    pub fn new(positions: usize) -> Self {
        Self { need: Need::Positions(positions), kv_tokens: None }
    }

    /// Sets the tokens whose keys and values the pool holds, over all sequences. By default it holds 16 of the longest,
    /// or fewer, down to one, so as to take at most a quarter of the memory that the weights leave.
    pub fn kv_tokens(self, kv_tokens: usize) -> Self {
        Self { kv_tokens: Some(kv_tokens), ..self }
    }
}

impl<'a, T: AsRef<[Request]> + ?Sized> From<&'a T> for Capacity<'a> {
    fn from(work: &'a T) -> Self {
        Self { need: Need::Work(work.as_ref()), kv_tokens: None }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The length of the longest sequence.
    pub positions: usize,
    pub policy: Policy,
    pub layout: Layout,
    pub group_of_layer: Vec<usize>,
}

impl Plan {
    pub fn new(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        part: &Part,
        capacity: Capacity<'_>,
    ) -> Result<Self> {
        let (spec, block_size) = (&part.spec, context.kv_block_size());
        let mut policy = options.policy(spec);
        let positions = match capacity.need {
            Need::Positions(positions) => positions.min(spec.max_positions),
            Need::Work(work) => {
                Request::check_all(work, spec, usize::MAX)?;
                work.iter().map(|request| request.positions(spec)).max().unwrap_or(1)
            }
        };
        if positions == 0 || capacity.kv_tokens == Some(0) {
            return Err(Error::input("the positions and the KV tokens must each be at least 1"));
        }
        if let (Need::Work(work), false) = (capacity.need, spec.state_layers.is_empty()) {
            policy.max_batch = policy.max_batch.min(work.len().max(1));
        }
        let state_slots = if spec.state_layers.is_empty() { 0 } else { policy.max_batch.saturating_mul(2) };
        let layout = Layout { block_size, groups: Vec::new(), state_slots };
        let mut plan = Self { positions, policy, layout, group_of_layer: Vec::new() };
        for layer in &spec.kv_layers {
            let group = plan.layout.groups.iter().position(|(paging, _)| paging.window == layer.window);
            plan.group_of_layer.push(group.unwrap_or(plan.layout.groups.len()));
            if group.is_none() {
                let paging = Paging { block_size, window: layer.window };
                plan.layout.groups.push((paging, plan.wanted_blocks(spec, capacity, paging).max(1)));
            }
        }
        match (plan.layout.longest(positions), capacity.need) {
            (longest, Need::Work(_)) if longest < positions => {
                return Err(Error::input(format!(
                    "a pool of {longest} KV tokens cannot hold a sequence of {positions}; ask for more, or for fewer tokens"
                )));
            }
            (longest, _) => plan.positions = longest,
        }
        plan.fit(context, checkpoint, options, part, capacity).map(|()| plan)
    }

    fn wanted_blocks(&self, spec: &ModelSpec, capacity: Capacity<'_>, paging: Paging) -> usize {
        let Policy { prefill_chunk, max_batch, speculate, .. } = self.policy;
        let chunk = |prompt: usize| prefill_chunk.min(prompt).max(speculate.saturating_add(1));
        let tokens = match (capacity.kv_tokens, capacity.need) {
            (Some(tokens), _) => tokens,
            (None, Need::Positions(_)) => self.positions.saturating_mul(DEFAULT_SEQUENCES),
            (None, Need::Work(work)) => {
                let peak = |request: &Request| paging.peak_blocks(request.positions(spec), chunk(request.prompt.len()));
                let mut peaks: Vec<_> = work.iter().map(peak).collect();
                peaks.sort_unstable();
                return peaks.into_iter().rev().take(max_batch).fold(0, usize::saturating_add);
            }
        };
        // Under a window each sequence needs only so much. As much again is kept for reuse.
        let decoding = paging.peak_blocks(self.positions, chunk(1)).saturating_mul(max_batch).saturating_mul(2);
        let useful = decoding.saturating_add(paging.peak_blocks(self.positions, prefill_chunk));
        tokens.div_ceil(paging.block_size).min(if paging.window.is_some() { useful } else { usize::MAX })
    }

    /// Halves pools whose size nobody chose until they fit, which only makes sequences wait for each other.
    fn fit(
        &mut self,
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        part: &Part,
        capacity: Capacity<'_>,
    ) -> Result<()> {
        let (spec, positions) = (&part.spec, self.positions);
        let memory = context.memory_bytes().unwrap_or_else(host_bytes) as f64;
        let largest_buffer = context.largest_buffer_bytes().map_or(f64::INFINITY, |bytes| bytes as f64);
        let head_dim = spec.kv_layers.iter().map(|layer| layer.head_dim).max().unwrap_or(0);
        let table = match options.rope {
            RopePath::Cache => positions as f64 * (head_dim * context.activation_dtype().size()) as f64,
            RopePath::Direct => 0.0,
        };
        let slot: f64 = spec.state_layers.iter().map(|shape| (shape.elements() * size_of::<f32>()) as f64).sum();
        let (weights, state) =
            (weights_bytes(context, checkpoint, part)? as f64, slot * self.layout.state_slots as f64);
        let left = memory - weights - table - state;
        let share = if matches!(capacity.need, Need::Positions(_)) { DEFAULT_SHARE } else { 1.0 };
        let (kv, keys) = loop {
            let keys = spec.kv_layers.iter().zip(&self.group_of_layer).map(|(layer, &group)| {
                let element = layer.dtype(context, options.f32_kv).size();
                let factors =
                    [self.layout.groups[group].1, self.layout.block_size, layer.kv_heads, layer.head_dim, element];
                factors.iter().map(|&factor| factor as f64).product::<f64>()
            });
            let (kv, keys) = (2.0 * keys.clone().sum::<f64>(), keys.fold(0.0, f64::max));
            if capacity.kv_tokens.is_some() || (kv <= share * left && keys <= largest_buffer) || !self.halve() {
                break (kv, keys);
            }
        };

        let most_slots = self.layout.groups.iter().map(|(_, blocks)| blocks.saturating_mul(self.layout.block_size));
        let gigabytes = |bytes: f64| format!("{:.1} GB", bytes / 1e9);
        let why = if kv > left {
            let [kv, table, weights, memory] = [kv + state, table, weights, memory].map(gigabytes);
            format!("it needs {kv}, beside {table} for the RoPE table and {weights} of weights, in {memory} of memory")
        } else if keys > largest_buffer {
            format!("one layer's keys take {keys} bytes, and the device's largest buffer has {largest_buffer}")
        } else if most_slots.fold(positions.max(self.layout.state_slots), usize::max) > u32::MAX as usize {
            "its positions and slots must be numbered in 32 bits".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::input(format!(
            "the KV cache for sequences of up to {positions} tokens cannot fit: {why}; ask for fewer tokens"
        )))
    }

    /// False when no pool can shrink and still hold the longest sequence.
    fn halve(&mut self) -> bool {
        let mut has_shrunk = false;
        for (paging, blocks) in &mut self.layout.groups {
            let half = (*blocks / 2).max(paging.peak_blocks(self.positions, self.policy.prefill_chunk));
            has_shrunk |= half < *blocks;
            *blocks = half.min(*blocks);
        }
        has_shrunk
    }
}

/// The machine's memory, or its container's limit if that is lower. Where neither is known, there is no limit.
fn host_bytes() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    match system.total_memory() {
        0 => u64::MAX,
        installed => system.cgroup_limits().map_or(installed, |limits| limits.total_memory),
    }
}

/// What the weights will take on the device, from the formats and roles in which the model asks for them.
fn weights_bytes(context: &Context, checkpoint: &Checkpoint, part: &Part) -> Result<u64> {
    context.plan_weights(part.tokens.len(), |dry| {
        checkpoint
            .definition()
            .load(&Loader::new(dry, checkpoint, RopePath::Direct, &|| Ok(())).dry().with_share(part.share))
            .map(drop)
    })
}
