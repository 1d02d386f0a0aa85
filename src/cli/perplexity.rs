//! `opsel perplexity`

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::{Context, DeviceInfo, ErrorKind, Platform, Precision, Stats};
use serde::Serialize;

use super::record::RecordFlags;
use super::{DeviceFlags, Exit, Failure, Output, text_file};

/// Bounds the default window, since attention's time grows with its square.
const DEFAULT_CONTEXT: usize = 4096;
/// Bounds the logits of one pass, to 128 MB.
const LOGITS_PER_PASS: usize = 1 << 25;
/// A run that has taken this long says where it is after each window.
const QUIET_FOR: Duration = Duration::from_secs(10);

#[derive(Args)]
pub(super) struct PerplexityArgs {
    /// A folder, a GGUF file, or a Hugging Face id
    model: PathBuf,
    /// The text to score; `-` is stdin
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
    /// Score a longer text in windows of N tokens [default: the model's positions, up to 4096]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    context: Option<u32>,
    /// The most tokens in one forward pass [default: 512, or fewer with a large vocabulary]
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<NonZeroUsize>,
    /// List each scored token with its log-prob
    #[arg(long)]
    per_token: bool,
    #[command(flatten)]
    record: RecordFlags,
}

#[derive(Serialize)]
struct Report {
    /// `exp(mean_nll_nats)`.
    perplexity: f64,
    mean_nll_nats: f64,
    /// Those that were scored: all but the text's first.
    tokens: usize,
    windows: usize,
    context: usize,
    /// Of the forward passes and their log-probs, without the load.
    seconds: f64,
    device: &'static str,
    #[serde(flatten)]
    info: DeviceInfo,
    precision: Precision,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<Scored>,
    stats: Stats,
}

#[derive(Serialize)]
struct Scored {
    id: u32,
    logprob: f32,
}

pub(super) fn run(args: &PerplexityArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    opsel_ops::registry::device(flags.device_name())?;
    let text = text_file::read("--file", &args.file)?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let windows = args.windows(&checkpoint, &text)?;
    let fitting = (LOGITS_PER_PASS / checkpoint.vocab_size()).clamp(1, EngineOptions::DEFAULT_PREFILL_CHUNK);
    let options = flags.engine_options().max_batch(1).prefill_chunk(args.prefill_chunk.map_or(fitting, Into::into));
    let report = flags
        .with_context(|context| args.record.around(context, || args.score(context, &checkpoint, &options, &windows)))?;
    out.result(&report, || report.text())?;
    Ok(Exit::Done)
}

impl PerplexityArgs {
    fn context(&self, checkpoint: &Checkpoint) -> usize {
        self.context.map_or(checkpoint.max_positions().clamp(2, DEFAULT_CONTEXT), |tokens| tokens as usize)
    }

    /// Each window starts with a token that is not scored: the tokenizer's BOS, or else the token before the window.
    fn windows(&self, checkpoint: &Checkpoint, text: &str) -> Result<Vec<Request>, Failure> {
        let (context, positions) = (self.context(checkpoint), checkpoint.max_positions());
        if context > positions {
            return Err(Failure::input(format!("--context is {context}, past the model's {positions} positions")));
        }
        let tokenizer = checkpoint.tokenizer()?.ok_or_else(|| Failure::input("the model has no tokenizer.json"))?;
        let ids = tokenizer.encode(text)?;
        if ids.len() < 2 {
            let file = self.file.display();
            return Err(Failure::input(format!("{file}: has nothing to score; it needs at least two tokens")));
        }
        let bos = tokenizer.encode("")?.first().copied().filter(|&first| first == ids[0]);
        let window =
            |(before, scored): (usize, &[u32])| Request::new([&[bos.unwrap_or(ids[before])], scored].concat(), 1);
        Ok((0..).step_by(context - 1).zip(ids[1..].chunks(context - 1)).map(window).collect())
    }

    fn score(
        &self,
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        windows: &[Request],
    ) -> Result<Report, Failure> {
        if context.info().platform == Platform::Mock {
            let device = context.device_name();
            return Err(Failure::new(ErrorKind::Unavailable, format!("`{device}` is a mock, which computes nothing")));
        }
        let mut engine = Engine::load(context, checkpoint, options, windows)?;
        let (start, mut scored) = (Instant::now(), Vec::new());
        for (window, number) in windows.iter().map(Request::prompt).zip(1..) {
            let logprobs = engine.prompt_logprobs(window)?;
            scored.extend(window[1..].iter().zip(logprobs).map(|(&id, logprob)| Scored { id, logprob }));
            if start.elapsed() > QUIET_FOR && number < windows.len() {
                tracing::info!("window {number} of {} is done", windows.len());
            }
        }
        if let Some(at) = scored.iter().position(|token| !token.logprob.is_finite()) {
            let problem = format!("the logits for token {} are not finite; `diff` names the first wrong op", at + 1);
            return Err(Failure::new(ErrorKind::Failed, problem));
        }
        let mean_nll_nats = -scored.iter().map(|token| f64::from(token.logprob)).sum::<f64>() / scored.len() as f64;
        Ok(Report {
            perplexity: mean_nll_nats.exp(),
            mean_nll_nats,
            tokens: scored.len(),
            windows: windows.len(),
            context: self.context(checkpoint),
            seconds: start.elapsed().as_secs_f64(),
            device: context.device_name(),
            info: context.info(),
            precision: context.precision(),
            logprobs: if self.per_token { scored } else { Vec::new() },
            stats: context.stats(),
        })
    }
}

impl Report {
    fn text(&self) -> String {
        let Self { perplexity, mean_nll_nats, tokens, windows, context, seconds, device, precision, .. } = self;
        let mut text: String = self.logprobs.iter().map(|it| format!("{:>6}  {:9.5}\n", it.id, it.logprob)).collect();
        let span = if *windows == 1 { "one window".into() } else { format!("{windows} windows of up to {context}") };
        text += &format!("{tokens} tokens scored in {span}, on `{device}` ({precision} class), in {seconds:.2} s\n");
        text + &format!("perplexity {perplexity:.4} ({mean_nll_nats:.5} nats a token)\n")
    }
}
