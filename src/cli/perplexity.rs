//! `opsel perplexity`

mod against;
mod scorer;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use opsel_models::{Checkpoint, EngineOptions, Request, Tokenizer};
use opsel_ops::{Context, DeviceInfo, Precision, Stats, registry};
use serde::Serialize;

use self::against::{Against, Comparison};
use self::scorer::Scorer;
use super::record::RecordFlags;
use super::{DeviceFlags, Exit, Failure, Output, text_file};

/// Bounds the default window, since attention's time grows with its square.
const DEFAULT_CONTEXT: usize = 4096;
/// Bounds the logits of one pass, to 128 MB.
const LOGITS_PER_PASS: usize = 1 << 25;
/// A run says where it is this often.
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
    /// Compare each position's predictions with those of this device, which runs with its default options
    #[arg(long, value_name = "DEVICE")]
    against: Option<String>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    against: Option<Against>,
    stats: Stats,
}

#[derive(Serialize)]
struct Scored {
    id: u32,
    logprob: f32,
}

/// A text, cut into the requests that score it.
struct Text<'a> {
    checkpoint: &'a Checkpoint,
    tokenizer: &'a Tokenizer,
    ids: Vec<u32>,
    /// The most tokens in a window.
    context: usize,
    windows: Vec<Request>,
}

pub(super) fn run(args: &PerplexityArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    args.against
        .as_deref()
        .into_iter()
        .chain([flags.device_name()])
        .try_for_each(|it| registry::device(it).map(drop))?;
    let text = text_file::read("--file", &args.file)?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let text = args.cut(&checkpoint, &text)?;
    let fitting = (LOGITS_PER_PASS / checkpoint.vocab_size()).clamp(1, EngineOptions::DEFAULT_PREFILL_CHUNK);
    let options = flags.engine_options().max_batch(1).prefill_chunk(args.prefill_chunk.map_or(fitting, Into::into));
    let report = flags.with_context(|context| {
        let trusted = args.against.as_deref().map(|device| Context::open(&flags.defaults_for(device))).transpose()?;
        let report = args.record.around(context, || args.score(context, trusted.as_ref(), &options, &text))?;
        trusted.iter().try_for_each(Context::close)?;
        Ok(report)
    })?;
    out.result(&report, || report.text())?;
    Ok(Exit::Done)
}

impl PerplexityArgs {
    /// Each window starts with a token that is not scored: the tokenizer's BOS, or else the token before the window.
    fn cut<'a>(&self, checkpoint: &'a Checkpoint, text: &str) -> Result<Text<'a>, Failure> {
        let positions = checkpoint.max_positions();
        let context = self.context.map_or(positions.clamp(2, DEFAULT_CONTEXT), |tokens| tokens as usize);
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
        let window = |(before, scored): (usize, &[u32])| {
            let request = Request::new([&[bos.unwrap_or(ids[before])], scored].concat(), 0).with_prompt_scores(0);
            if self.against.is_some() { request.with_prompt_distributions() } else { request }
        };
        let windows = (0..).step_by(context - 1).zip(ids[1..].chunks(context - 1)).map(window).collect();
        Ok(Text { checkpoint, tokenizer, ids, context, windows })
    }

    fn score(
        &self,
        context: &Context,
        trusted: Option<&Context>,
        options: &EngineOptions,
        text: &Text<'_>,
    ) -> Result<Report, Failure> {
        let load = |context| Scorer::load(context, text.checkpoint, options, &text.windows);
        let (mut scorer, mut trusted) = (load(context)?, trusted.map(load).transpose()?);
        let (tokens, mut logprobs, mut comparisons) = (text.ids.len() - 1, Vec::new(), Vec::new());
        let mut said = Instant::now();
        for done in 0..tokens {
            if is_due(&mut said, Instant::now()) {
                tracing::info!("{done} of {tokens} tokens are scored");
            }
            let score = scorer.next()?;
            logprobs.extend(self.per_token.then_some(Scored { id: score.id, logprob: score.logprob }));
            if let Some(trusted) = &mut trusted {
                let [found, trusted] = [score, trusted.next()?].map(|score| score.logprobs.unwrap_or_default());
                let comparison = Comparison::of(&found, &trusted);
                comparisons.push(if comparison.kl.is_finite() { comparison } else { return Err(scorer.not_finite()) });
            }
        }
        let against =
            |it: Scorer<'_>| Against::new(it.device, it.mean_nll_nats().exp(), &comparisons, &text.ids, text.tokenizer);
        Ok(Report {
            perplexity: scorer.mean_nll_nats().exp(),
            mean_nll_nats: scorer.mean_nll_nats(),
            tokens,
            windows: text.windows.len(),
            context: text.context,
            seconds: scorer.spent.as_secs_f64(),
            device: scorer.device,
            info: context.info(),
            precision: context.precision(),
            logprobs,
            against: trusted.map(against).transpose()?,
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
        text += &format!("perplexity {perplexity:.4} ({mean_nll_nats:.5} nats a token)\n");
        text + &self.against.as_ref().map(ToString::to_string).unwrap_or_default()
    }
}

/// Whether a run that last spoke at `said` should now say where it is.
fn is_due(said: &mut Instant, now: Instant) -> bool {
    let is_due = now - *said > QUIET_FOR;
    if is_due {
        *said = now;
    }
    is_due
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_a_line_every_ten_seconds_however_short_the_windows() {
        let start = Instant::now();
        let mut said = start;
        let moments = (0..3500).map(|hundredths| start + Duration::from_millis(10 * hundredths));
        assert_eq!(moments.filter(|&now| is_due(&mut said, now)).count(), 3);
    }
}
