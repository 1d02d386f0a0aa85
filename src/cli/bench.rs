//! `opsel bench`: the measurements of llama.cpp's `llama-bench` and `llama-batched-bench`, on the paged engine.

use std::path::PathBuf;
use std::time::Instant;

use clap::{Args, value_parser};
use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::{Context, DeviceInfo, Platform, Stats};
use serde::Serialize;

use super::record::RecordFlags;
use super::{DeviceFlags, Exit, Failure, Output, table};

/// A decode run is reported in this many spans of positions.
const SPANS: usize = 8;
/// Bounds the prompts, which are made before the engine can judge them.
const MAX_PROMPT_TOKENS: u64 = 1 << 24;

#[derive(Args)]
pub(super) struct BenchArgs {
    /// A folder, a GGUF file, or a Hugging Face id
    model: PathBuf,
    /// Time one prompt of N tokens; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 512)]
    prefill: u32,
    /// Time N decoding steps; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 128)]
    decode: u32,
    /// Decode after N tokens that are already in the cache, and not timed
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Decode N sequences at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    batch: u16,
    /// Timed runs of each test, after a warm-up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    repetitions: u16,
    /// The most prompt tokens in one forward pass
    #[arg(long, value_name = "N", default_value_t = EngineOptions::DEFAULT_PREFILL_CHUNK as u32)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    prefill_chunk: u32,
    #[command(flatten)]
    record: RecordFlags,
}

#[derive(Serialize)]
struct Report {
    model: String,
    device: &'static str,
    info: DeviceInfo,
    load_seconds: f64,
    prefill: Option<Speed>,
    decode: Option<Decode>,
    /// The process's largest resident set, where the system tells.
    peak_memory_bytes: Option<u64>,
    weights_bytes: u64,
    peak_kv_blocks: usize,
    kv_block_size: usize,
    stats: Stats,
}

#[derive(Serialize)]
struct Speed {
    /// In each sequence.
    tokens: u32,
    /// The median of the samples.
    tokens_per_second: f64,
    /// Tokens per second over all sequences, in each repetition.
    samples: Vec<f64>,
}

#[derive(Serialize)]
struct Decode {
    #[serde(flatten)]
    speed: Speed,
    depth: u32,
    batch: u16,
    by_position: Vec<Span>,
}

#[derive(Serialize)]
struct Span {
    first_position: usize,
    last_position: usize,
    /// The median over the span's steps in all repetitions.
    ms_per_step: f64,
    /// Since the decode test began, as the span ended in its first run.
    peak_kv_blocks: usize,
}

/// One decoding step of all sequences.
struct TimedStep {
    seconds: f64,
    peak_kv_blocks: usize,
}

pub(super) fn run(args: &BenchArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    opsel_ops::registry::device(flags.device_name())?;
    let checkpoint = Checkpoint::open(&args.model)?;
    args.check(&checkpoint)?;
    let options = flags.engine_options().prefill_chunk(args.prefill_chunk as usize);
    let options = options.max_batch(args.batch.into()).prefill_first(true);
    let report =
        flags.with_context(|context| args.record.around(context, || args.measure(context, &checkpoint, &options)))?;
    if report.info.platform != Platform::Hardware {
        tracing::warn!("these are the speeds of a {}, not of the device's hardware", report.info.platform);
    }
    out.result(&report, || report.text())?;
    Ok(Exit::Done)
}

impl BenchArgs {
    fn check(&self, checkpoint: &Checkpoint) -> Result<(), Failure> {
        if self.prefill == 0 && self.decode == 0 {
            return Err(Failure::input("--prefill and --decode are both 0, so there is nothing to time"));
        }
        let (prefill, depth, limit) = (u64::from(self.prefill), u64::from(self.depth), checkpoint.max_positions());
        for (flags, positions) in [("--prefill", prefill), ("--depth plus --decode", depth + u64::from(self.decode))] {
            if positions > limit as u64 {
                return Err(Failure::input(format!(
                    "{flags} is {positions}, past the model's {limit} positions (max_position_embeddings)"
                )));
            }
        }
        if prefill.max(depth * u64::from(self.batch)) > MAX_PROMPT_TOKENS {
            return Err(Failure::input(format!(
                "--prefill, and --depth × --batch, may be at most {MAX_PROMPT_TOKENS}"
            )));
        }
        Ok(())
    }

    fn measure(&self, context: &Context, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Report, Failure> {
        let prompt = |sequence: u64, len: u32| {
            let scattered = |index| (index + 1 + sequence * 7919) * 2_654_435_761 % checkpoint.vocab_size() as u64;
            (0..u64::from(len.max(1))).map(|index| scattered(index) as u32).collect()
        };
        let decoding = |depth: u32, steps: u32| -> Vec<Request> {
            // At depth 0 the one-token prompt is itself the first step. A longer one yields a token that is not timed.
            let tokens = steps as usize + usize::from(depth > 0);
            (0..self.batch.into()).map(|sequence| Request::new(prompt(sequence, depth), tokens)).collect()
        };
        let (prefill, decode) = ([Request::new(prompt(0, self.prefill), 1)], decoding(self.depth, self.decode));

        let start = Instant::now();
        let mut engine = Engine::load(context, checkpoint, options, &[&prefill[..], &decode].concat())?;
        context.sync()?;
        let load_seconds = start.elapsed().as_secs_f64();

        // A device may take two passes to bring its weights into their final form. Prefill's warm-up is one of them.
        let warm_up =
            if self.decode > 0 { decoding(0, self.decode.min(2)) } else { vec![Request::new(prompt(0, 1), 1)] };
        for _ in 0..if self.decode == 1 { 2 } else { 1 } {
            engine.generate(&warm_up, |_| {})?;
        }

        // Decoding goes first, so that its peaks of KV blocks are its own.
        let decode = (self.decode > 0).then(|| self.time_decode(context, &mut engine, &decode)).transpose()?;
        let prefill = (self.prefill > 0).then(|| self.time_prefill(context, &mut engine, &prefill)).transpose()?;
        Ok(Report {
            model: self.model.display().to_string(),
            device: context.device_name(),
            info: context.info(),
            load_seconds,
            prefill,
            decode,
            peak_memory_bytes: peak_memory_bytes(),
            weights_bytes: checkpoint.weights_bytes(),
            peak_kv_blocks: engine.usage().peak_kv_blocks,
            kv_block_size: context.kv_block_size(),
            stats: context.stats(),
        })
    }

    fn time_prefill(&self, context: &Context, engine: &mut Engine, request: &[Request]) -> Result<Speed, Failure> {
        let mut once = || -> Result<f64, Failure> {
            let start = Instant::now();
            engine.generate(request, |_| {})?;
            context.sync()?;
            Ok(f64::from(self.prefill) / start.elapsed().as_secs_f64())
        };
        once()?;
        Ok(Speed::new(self.prefill, (0..self.repetitions).map(|_| once()).collect::<Result<_, _>>()?))
    }

    fn time_decode(&self, context: &Context, engine: &mut Engine, requests: &[Request]) -> Result<Decode, Failure> {
        let runs = (0..self.repetitions).map(|_| self.decode_once(context, engine, requests));
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        let tokens = f64::from(self.decode) * f64::from(self.batch);
        let samples = runs.iter().map(|steps| tokens / steps.iter().map(|step| step.seconds).sum::<f64>()).collect();

        let (steps, depth) = (self.decode as usize, self.depth as usize);
        let span = |first: usize| {
            let last = steps.min(first + steps.div_ceil(SPANS)) - 1;
            let seconds = runs.iter().flat_map(|run| &run[first..=last]).map(|step| step.seconds);
            Span {
                first_position: depth + first,
                last_position: depth + last,
                ms_per_step: 1e3 * median(seconds.collect()),
                peak_kv_blocks: runs[0][last].peak_kv_blocks,
            }
        };
        let by_position = (0..steps).step_by(steps.div_ceil(SPANS)).map(span).collect();
        Ok(Decode { speed: Speed::new(self.decode, samples), depth: self.depth, batch: self.batch, by_position })
    }

    fn decode_once(&self, context: &Context, engine: &mut Engine, work: &[Request]) -> Result<Vec<TimedStep>, Failure> {
        let mut batch = engine.start(work)?;
        // Until each sequence has its next token, which is one pass unless the prompts exceed a chunk.
        let mut advance = || -> Result<usize, Failure> {
            let mut tokens = 0;
            while tokens < work.len()
                && let Some(new) = batch.step()?
            {
                tokens += new.len();
            }
            Ok(batch.usage().peak_kv_blocks)
        };
        if self.depth > 0 {
            advance()?;
        }
        context.sync()?;
        let timed = |_| {
            let start = Instant::now();
            let peak_kv_blocks = advance()?;
            Ok(TimedStep { seconds: start.elapsed().as_secs_f64(), peak_kv_blocks })
        };
        (0..self.decode).map(timed).collect()
    }
}

impl Speed {
    fn new(tokens: u32, samples: Vec<f64>) -> Self {
        Self { tokens, tokens_per_second: median(samples.clone()), samples }
    }

    fn row(&self, test: &str, depth: u32, batch: u16) -> [String; 7] {
        let samples = || self.samples.iter().copied();
        let speeds = [self.tokens_per_second, samples().fold(f64::INFINITY, f64::min), samples().fold(0.0, f64::max)];
        let [median, lowest, highest] = speeds.map(|speed| format!("{speed:.1}"));
        [test.to_owned(), self.tokens.to_string(), depth.to_string(), batch.to_string(), median, lowest, highest]
    }
}

impl Report {
    fn text(&self) -> String {
        let prefill = self.prefill.iter().map(|speed| speed.row("prefill", 0, 1));
        let decode = self.decode.iter().map(|decode| decode.speed.row("decode", decode.depth, decode.batch));
        let mut text = format!("{} on {} ({})\n\n", self.model, self.device, self.info.runs_on);
        text += &table::render(["test", "tokens", "depth", "batch", "tokens/s", "min", "max"], prefill.chain(decode));
        if let Some(decode) = &self.decode {
            let row = |span: &Span| {
                let positions = format!("{}-{}", span.first_position, span.last_position);
                [positions, format!("{:.3}", span.ms_per_step), span.peak_kv_blocks.to_string()]
            };
            text += "\n";
            text += &table::render(["positions", "ms/step", "peak KV blocks"], decode.by_position.iter().map(row));
        }
        text += &format!("\nloaded {:.1} MB of weights in {:.2} s", self.weights_bytes as f64 / 1e6, self.load_seconds);
        text.extend(self.peak_memory_bytes.map(|bytes| format!("; peak memory {:.1} MB", bytes as f64 / 1e6)));
        text + "\n"
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

fn peak_memory_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
