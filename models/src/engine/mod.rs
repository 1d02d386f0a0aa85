//! The engine owns the KV pool and the step boundary: it turns requests into forward passes.

mod batch;
mod blocks;
mod memory;
mod plan;
mod request;
mod sampling;

use std::cell::{OnceCell, RefCell};
use std::thread;

use opsel_ops::unstable::Replayer;
use opsel_ops::{
    Context, Error, GreedyArgmax, GreedyArgmaxArgs, HostTensor, KvCache, Platform, Result, Shape, Site, Step, Tensor,
};
use serde::Serialize;

use crate::{Checkpoint, Loader, Model, ModelSpec, OpCounts, Rope, RopePath};
pub use batch::Batch;
use blocks::{BlockPool, Paging};
use plan::Plan;
pub use request::{Completion, FinishReason, Request, Token};
pub use sampling::Sampling;

/// How an [`Engine`] loads and schedules.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    rope: RopePath,
    prefill_chunk: usize,
    max_batch: Option<usize>,
    prefill_first: bool,
    allow_unlisted: bool,
    f32_kv: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            rope: RopePath::default(),
            prefill_chunk: Self::DEFAULT_PREFILL_CHUNK,
            max_batch: None,
            prefill_first: false,
            allow_unlisted: false,
            f32_kv: false,
        }
    }
}

impl EngineOptions {
    /// The prefill chunk unless another is set.
    pub const DEFAULT_PREFILL_CHUNK: usize = 512;

    /// Sets where RoPE's angles come from.
    pub fn rope(self, rope: RopePath) -> Self {
        Self { rope, ..self }
    }

    /// Sets the most prompt tokens in one pass, over all sequences.
    pub fn prefill_chunk(self, prefill_chunk: usize) -> Self {
        Self { prefill_chunk, ..self }
    }

    /// Sets the most sequences that run at once, and so the size of the pool. The others queue. By default it is as
    /// many as have 64 MiB of logits, and at least 16.
    pub fn max_batch(self, max_batch: usize) -> Self {
        Self { max_batch: Some(max_batch), ..self }
    }

    /// Makes decoding wait while any prompt is being fed. By default one pass does both.
    pub fn prefill_first(self, prefill_first: bool) -> Self {
        Self { prefill_first, ..self }
    }

    /// Loads an architecture even if the device lists others and not this one.
    pub fn allow_unlisted(self, allow_unlisted: bool) -> Self {
        Self { allow_unlisted, ..self }
    }

    /// Keeps every layer's keys and values in `f32` if the device offers that, though the model does not ask.
    #[doc(hidden)]
    pub fn f32_kv(self) -> Self {
        Self { f32_kv: true, ..self }
    }

    /// Refuses settings that cannot run, and an architecture that the device does not list. Loading checks this first.
    pub fn check(&self, context: &Context, architecture: &str) -> Result<()> {
        if self.prefill_chunk == 0 || self.max_batch == Some(0) {
            return Err(Error::input("the prefill chunk and the batch must each be at least 1"));
        }
        match context.architectures() {
            Some(listed) if !self.allow_unlisted && !listed.contains(&architecture) => Err(Error::input(format!(
                "device `{}` supports {}, and not {architecture}; pass --allow-unlisted to try it anyway",
                context.device_name(),
                listed.join(", ")
            ))),
            _ => Ok(()),
        }
    }

    fn batch_limit(&self, spec: &ModelSpec) -> usize {
        self.max_batch.unwrap_or(((64 << 20) / size_of::<f32>() / spec.vocab_size).max(16))
    }

    fn peak_blocks(&self, request: &Request, spec: &ModelSpec, paging: Paging) -> usize {
        paging.peak_blocks(request.positions(spec), self.prefill_chunk.min(request.prompt.len()))
    }
}

/// What an engine has done since it loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Forward passes.
    pub forward_passes: u64,
    /// Those of them that yielded logits.
    pub logits_passes: u64,
    /// The bytes that the engine asked to download: ids, and logits for log-probs or sampling.
    pub bytes_requested: u64,
    /// The most KV blocks in use at once. A block stands for its tokens in all layers that share a window.
    pub peak_kv_blocks: usize,
}

/// A model on a device, with a pool of KV blocks that its requests share and reuse.
pub struct Engine {
    /// First, so that what a recording points to outlives it.
    replayer: Replayer,
    /// A mock loads no kernels that a recording could point to. TT-Metal's crashes when it is asked for one.
    records: bool,
    model: Box<dyn Model>,
    caches: Vec<KvCache>,
    argmax: Site<GreedyArgmax>,
    spec: ModelSpec,
    options: EngineOptions,
    positions: usize,
    /// The length that every prompt must pass, under the long frequencies of `longrope`.
    prompts_past: usize,
    groups: Vec<KvGroup>,
    usage: Usage,
    /// Last, so that the device outlives what is on it.
    context: Context,
}

struct KvGroup {
    paging: Paging,
    pool: BlockPool,
}

/// What a pass sends to the host, with a row for each sequence that yields a token.
#[derive(Default)]
struct PassOutput {
    argmax: Vec<u32>,
    logits: Option<HostTensor>,
    /// Whether the device saw a NaN or +∞ among the logits.
    bad_logits: bool,
}

impl Engine {
    /// Loads the model, with a KV pool and a RoPE table just large enough for `work`.
    ///
    /// The work is checked, not run. The engine then takes any requests that are no longer, any number of times.
    pub fn load(context: &Context, checkpoint: &Checkpoint, options: &EngineOptions, work: &[Request]) -> Result<Self> {
        options.check(context, checkpoint.architecture())?;
        let plan = Plan::new(context, checkpoint, options, work)?;
        let (model, ropes) = load_model(context, checkpoint, options, &|| Ok(()))?;
        Self::assemble(context, checkpoint, options, &plan, model, &ropes)
    }

    /// Like [`Engine::load`], with the work made by `prepare` on another thread while the weights load: parsing a
    /// tokenizer can take as long as they do. Work that is refused ends the load at once.
    pub fn load_while(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        prepare: impl FnOnce() -> Result<Vec<Request>> + Send,
    ) -> Result<(Self, Vec<Request>)> {
        options.check(context, checkpoint.architecture())?;
        thread::scope(|scope| {
            let worker = RefCell::new(Some(scope.spawn(prepare)));
            let planned = OnceCell::new();
            let collect = |wait: bool| {
                if let Some(worker) = worker.borrow_mut().take_if(|worker| wait || worker.is_finished()) {
                    let work = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                    let plan = Plan::new(context, checkpoint, options, &work)?;
                    planned.get_or_init(|| (plan, work));
                }
                Ok(())
            };
            let (model, ropes) = load_model(context, checkpoint, options, &|| collect(false))?;
            collect(true)?;
            let (plan, work) = planned.into_inner().ok_or_else(|| Error::input("the work was refused"))?;
            Ok((Self::assemble(context, checkpoint, options, &plan, model, &ropes)?, work))
        })
    }

    fn assemble(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        plan: &Plan,
        model: Box<dyn Model>,
        ropes: &[Rope],
    ) -> Result<Self> {
        let mut spec = checkpoint.spec().clone();
        spec.op_counts = spec.op_counts.only_on(options.rope).per_logits_pass::<GreedyArgmax>(1);
        ropes.iter().try_for_each(|rope| rope.build_table(plan.positions))?;
        let caches = spec.kv_layers.iter().zip(&plan.group_of_layer).map(|(layer, &group)| {
            context.kv_cache(
                layer.dtype(context, options.f32_kv),
                plan.groups[group].1 as usize,
                layer.kv_heads,
                layer.head_dim,
                group,
            )
        });
        Ok(Self {
            replayer: Replayer::default(),
            records: context.info().platform != Platform::Mock,
            model,
            caches: caches.collect::<Result<_>>()?,
            argmax: context.site("argmax")?,
            spec,
            options: options.clone(),
            positions: plan.positions,
            prompts_past: ropes.iter().filter_map(Rope::prompts_past).max().unwrap_or(0),
            groups: plan.groups.iter().map(|&(paging, size)| KvGroup { paging, pool: BlockPool::new(size) }).collect(),
            usage: Usage::default(),
            context: context.clone(),
        })
    }

    /// Runs `requests` to their ends as one ragged batch, and shows `on_token` each token as it comes.
    pub fn generate(&mut self, requests: &[Request], mut on_token: impl FnMut(&Token)) -> Result<Vec<Completion>> {
        let mut batch = self.start(requests)?;
        while let Some(tokens) = batch.step()? {
            tokens.iter().for_each(&mut on_token);
        }
        Ok(batch.into_completions())
    }

    /// Begins `requests`, for a caller that wants to take each forward pass itself.
    pub fn start<'a>(&'a mut self, requests: &'a [Request]) -> Result<Batch<'a>> {
        Batch::new(self, requests)
    }

    /// Runs `work` with a prefill chunk of at most this many tokens, and at least 1.
    #[doc(hidden)]
    pub fn with_chunk_of_at_most<T>(&mut self, tokens: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let own = self.options.prefill_chunk;
        self.options.prefill_chunk = tokens.clamp(1, own);
        let result = work(self);
        self.options.prefill_chunk = own;
        result
    }

    /// The model's declared calls, on the RoPE path that was asked for, with the engine's own `GreedyArgmax`.
    pub fn op_counts(&self) -> &OpCounts {
        &self.spec.op_counts
    }

    /// What it has done so far.
    pub fn usage(&self) -> Usage {
        Usage { peak_kv_blocks: self.groups.iter().map(|group| group.pool.peak()).sum(), ..self.usage }
    }

    fn pass(&mut self, step: &Step, download_logits: bool) -> Result<PassOutput> {
        let Self { replayer, records, model, caches, argmax, spec, usage, context, .. } = self;
        let forward = || {
            let (logits, rows) = (model.forward(step, caches)?, step.logit_rows().len());
            let (found, expected) = (logits.as_ref().map(|x| x.shape()), Shape::new(rows, spec.vocab_size));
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
            let outputs = &[ids, logits][..1 + usize::from(download_logits)];
            context.finish_step(outputs)?;
            usage.bytes_requested += outputs.iter().map(|tensor| tensor.size_in_bytes()).sum::<u64>();
            Ok(PassOutput {
                argmax: context.download(ids)?.ids()?,
                bad_logits: context.finds_bad_logits(logits)?,
                logits: download_logits.then(|| context.download(logits)).transpose()?,
            })
        };
        replayer.run(context, step, model.replay_key(step).filter(|_| *records), forward, finish)
    }
}

fn load_model(
    context: &Context,
    checkpoint: &Checkpoint,
    options: &EngineOptions,
    proceed: &dyn Fn() -> Result<()>,
) -> Result<(Box<dyn Model>, Vec<Rope>)> {
    let loader = Loader::new(context, checkpoint, options.rope, proceed);
    Ok((checkpoint.definition().load(&loader)?, loader.into_unsized().0))
}
