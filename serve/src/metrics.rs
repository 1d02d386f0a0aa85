//! `/metrics`, in Prometheus's text format.

use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder,
    exponential_buckets,
};

use crate::worker::Snapshot;

/// What the server counts as it goes. The engine's and the context's figures are read at each scrape.
pub(crate) struct Metrics {
    pub queue_time: Histogram,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub responses: IntCounterVec,
    pub prompt_tokens: IntCounter,
    pub reused_tokens: IntCounter,
    pub generated_tokens: IntCounter,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let seconds = |name, help| {
            Histogram::with_opts(HistogramOpts::new(name, help).buckets(exponential_buckets(0.001, 1.5, 32)?))
        };
        let make = || {
            Result::Ok(Self {
                queue_time: seconds("opsel_queue_time_seconds", "From a request's arrival to a sequence's first step")?,
                first_token: seconds("opsel_time_to_first_token_seconds", "From a request's arrival to a first token")?,
                between_tokens: seconds("opsel_inter_token_seconds", "Between two tokens of a sequence")?,
                responses: IntCounterVec::new(Opts::new("opsel_responses_total", "Responses begun"), &["status"])?,
                prompt_tokens: IntCounter::new("opsel_prompt_tokens_total", "Prompt tokens of started sequences")?,
                reused_tokens: IntCounter::new("opsel_reused_tokens_total", "Those found in the prefix cache")?,
                generated_tokens: IntCounter::new("opsel_generated_tokens_total", "Tokens given to clients")?,
            })
        };
        make().expect("the names and buckets are valid")
    }

    pub(crate) fn render(&self, Snapshot { proof, stats, occupancy }: &Snapshot) -> Result<String> {
        let registry = Registry::new();
        for histogram in [&self.queue_time, &self.first_token, &self.between_tokens] {
            registry.register(Box::new(histogram.clone()))?;
        }
        for counter in [&self.prompt_tokens, &self.reused_tokens, &self.generated_tokens] {
            registry.register(Box::new(counter.clone()))?;
        }
        registry.register(Box::new(self.responses.clone()))?;

        for (name, help, value) in [
            ("opsel_sequences_running", "Sequences in the batch", occupancy.running),
            ("opsel_sequences_waiting", "Sequences in the queue", occupancy.waiting),
            ("opsel_kv_blocks", "Blocks in the KV pool", occupancy.kv_blocks),
            ("opsel_kv_blocks_used", "Blocks that sequences hold", occupancy.kv_blocks_used),
            ("opsel_kv_blocks_cached", "Free blocks that are kept for reuse", occupancy.kv_blocks_cached),
            ("opsel_proof_holds", "1 if the backend proof holds", proof.holds.into()),
        ] {
            let gauge = IntGauge::new(name, help)?;
            gauge.set(value as i64);
            registry.register(Box::new(gauge))?;
        }
        for (name, help, value) in [
            ("opsel_forward_passes_total", "Forward passes", proof.usage.forward_passes),
            ("opsel_preemptions_total", "Sequences that lost their blocks to others", proof.usage.preemptions),
            ("opsel_drafted_tokens_total", "Tokens drafted by speculation", proof.usage.drafted_tokens),
            ("opsel_accepted_tokens_total", "Drafted tokens that were right", proof.usage.accepted_tokens),
            ("opsel_bytes_to_host_total", "Bytes copied from the device", stats.bytes_to_host),
            // Acceptance suites scrape these two by vLLM's names.
            ("vllm:prefix_cache_queries_total", "opsel_prompt_tokens_total", self.prompt_tokens.get()),
            ("vllm:prefix_cache_hits_total", "opsel_reused_tokens_total", self.reused_tokens.get()),
        ] {
            let counter = IntCounter::new(name, help)?;
            counter.inc_by(value);
            registry.register(Box::new(counter))?;
        }
        let by_op = |name, help| {
            let counters = IntCounterVec::new(Opts::new(name, help), &["op", "provider"])?;
            registry.register(Box::new(counters.clone())).map(|()| counters)
        };
        let selections = by_op("opsel_op_selections_total", "Calls that a provider on the device took")?;
        let declines = by_op("opsel_op_declines_total", "Calls that a provider declined")?;
        let fallbacks = by_op("opsel_op_fallbacks_total", "Calls that ran on the host")?;
        for row in &stats.ops {
            for (counters, count) in
                [(&selections, row.selections), (&declines, row.declines), (&fallbacks, row.fallbacks)]
            {
                counters.with_label_values(&[row.op, row.provider]).inc_by(count);
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
