//! Sizes the KV pools and the RoPE table from the work asked for, and refuses what cannot fit.

use opsel_ops::{Context, DType, Error, Result};

use super::blocks::Paging;
use super::{EngineOptions, Request};
use crate::{Checkpoint, Loader, RopePath};

pub(super) struct Plan {
    /// The length of the longest sequence.
    pub positions: usize,
    /// Layers with the same window share a group, and so a block table: its paging, and the blocks of its pool.
    pub groups: Vec<(Paging, u32)>,
    pub group_of_layer: Vec<usize>,
}

impl Plan {
    pub fn new(context: &Context, checkpoint: &Checkpoint, options: &EngineOptions, work: &[Request]) -> Result<Self> {
        let spec = checkpoint.spec();
        Request::check_all(work, spec)?;
        let positions = work.iter().map(|request| request.positions(spec)).max().unwrap_or(1);
        let block_size = context.kv_block_size();

        let mut groups: Vec<(Paging, usize)> = Vec::new();
        let mut group_of_layer = Vec::new();
        let mut kv_bytes = 0.0;
        for layer in &spec.kv_layers {
            let group = groups.iter().position(|(paging, _)| paging.window == layer.window).unwrap_or_else(|| {
                let paging = Paging { block_size, window: layer.window };
                let mut peaks: Vec<_> = work.iter().map(|request| options.peak_blocks(request, spec, paging)).collect();
                peaks.sort_unstable();
                let blocks = peaks.into_iter().rev().take(options.batch_limit(spec)).fold(0, usize::saturating_add);
                groups.push((paging, blocks.max(1)));
                groups.len() - 1
            });
            group_of_layer.push(group);
            let element = layer.dtype(context, options.f32_kv).size();
            let factors = [2, groups[group].1, block_size, layer.kv_heads, layer.head_dim, element];
            kv_bytes += factors.iter().map(|&factor| factor as f64).product::<f64>();
        }

        if spec.kv_layers.iter().any(|layer| layer.f32) && context.widest_kv_dtype() != DType::F32 {
            let (architecture, device, dtype) = (checkpoint.architecture(), context.device_name(), context.kv_dtype());
            tracing::warn!(
                "{architecture} asks for keys and values in f32, but device `{device}` keeps them in {dtype}; its \
                 log-probs may be far off"
            );
        }

        let head_dim = spec.kv_layers.iter().map(|layer| layer.head_dim).max().unwrap_or(0);
        let table_bytes = match options.rope {
            RopePath::Cache => positions as f64 * (head_dim * context.activation_dtype().size()) as f64,
            RopePath::Direct => 0.0,
        };
        let refuse = |why: String| {
            Error::input(format!(
                "the KV cache for sequences of up to {positions} tokens cannot fit: {why}; ask for fewer tokens or \
                 prompts"
            ))
        };
        if let Some(memory) = context.memory_bytes().or_else(super::memory::host_bytes) {
            let (weights, memory) = (weights_bytes(context, checkpoint)? as f64, memory as f64);
            if kv_bytes + table_bytes + weights > memory {
                let [kv, table, weights, memory] = [kv_bytes, table_bytes, weights, memory].map(|bytes| bytes / 1e9);
                return Err(refuse(format!(
                    "it needs {kv:.1} GB, beside {table:.1} GB for the RoPE table and {weights:.1} GB of weights, in \
                     {memory:.1} GB of memory"
                )));
            }
        }
        let most_slots = groups.iter().map(|(_, blocks)| blocks.saturating_mul(block_size)).max().unwrap_or(0);
        if most_slots.max(positions) > u32::MAX as usize {
            return Err(refuse("its positions and slots must be numbered in 32 bits".to_owned()));
        }
        let groups = groups.into_iter().map(|(paging, blocks)| (paging, blocks as u32)).collect();
        Ok(Self { positions, groups, group_of_layer })
    }
}

/// What the weights will take on the device, from the formats and roles in which the model asks for them.
fn weights_bytes(context: &Context, checkpoint: &Checkpoint) -> Result<u64> {
    context.plan_weights(checkpoint.vocab_size(), |dry| {
        checkpoint.definition().load(&Loader::new(dry, checkpoint, RopePath::Direct, &|| Ok(())).dry()).map(drop)
    })
}
