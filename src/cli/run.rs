//! `opsel run`

mod prompts;
mod transcript;

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use opsel_models::{Checkpoint, Engine, EngineOptions, Message, Request, Sampling, Usage};
use opsel_ops::{Error, Stats};
use serde::Serialize;

pub(super) use self::prompts::refuse_flag_as_prompt;
use self::prompts::{Prompt, Prompts};
use self::transcript::{Generated, Transcript};
use super::record::RecordFlags;
use super::{DeviceFlags, Exit, Failure, Output};

#[derive(Args)]
pub(super) struct RunArgs {
    /// A folder, a GGUF file, or a Hugging Face id
    model: PathBuf,
    #[command(flatten)]
    prompts: Prompts,
    /// Make each text prompt a user's turn in the model's chat template
    #[arg(long, requires = "text")]
    chat: bool,
    /// The most tokens to generate for each prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_tokens: usize,
    /// Go on past the model's stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Report each step's K best log-probs
    #[arg(long, value_name = "K")]
    logprobs: Option<usize>,
    /// Sample at this temperature; 0 is greedy [default: 0, or 1 with --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among the likeliest tokens whose probabilities reach P [default: 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// The seed of each prompt's sampling [default: a random one]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// The most prompt tokens in one forward pass
    #[arg(long, value_name = "N", default_value_t = EngineOptions::DEFAULT_PREFILL_CHUNK)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    prefill_chunk: usize,
    #[command(flatten)]
    record: RecordFlags,
}

#[derive(Serialize)]
struct Report {
    outputs: Vec<Generated>,
    stats: Stats,
    usage: Usage,
    /// Only when sampling.
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<u64>,
}

pub(super) fn run(args: &RunArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let seed = args.seed.unwrap_or_else(random_seed);
    let sampling = args.sampling(seed)?;
    let prompts = args.prompts.read()?;
    opsel_ops::registry::device(flags.device_name())?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let options = flags.engine_options().prefill_chunk(args.prefill_chunk);

    let report = flags.with_context(|context| {
        args.record.around(context, || {
            let prepare = || args.requests(&prompts, &checkpoint, sampling);
            let (mut engine, requests) = if are_short_text(&prompts, &checkpoint) {
                Engine::load_while(context, &checkpoint, &options, prepare)?
            } else {
                let requests = prepare()?;
                (Engine::load(context, &checkpoint, &options, &requests)?, requests)
            };
            let mut transcript = Transcript::new(&requests, checkpoint.tokenizer()?, args.best_logprobs())?;
            let mut batch = engine.start(&requests)?;
            while let Some(tokens) = batch.step()? {
                tokens.iter().try_for_each(|token| transcript.push(token))?;
                if !out.is_json() {
                    transcript.print_news(out)?;
                    if out.reader_has_left() {
                        break;
                    }
                }
            }
            let seed = sampling.map(|_| seed);
            Ok(Report { outputs: transcript.outputs, stats: context.stats(), usage: engine.usage(), seed })
        })
    })?;

    let positions = checkpoint.max_positions();
    let cut_short = |output: &Generated| {
        let generated = output.token_ids.len();
        generated < args.max_tokens && output.prompt_ids.len() + generated > positions
    };
    if report.outputs.iter().any(cut_short) {
        tracing::warn!("generation ended at the model's limit of {positions} positions");
    }
    if out.is_json() {
        out.json(&report)?;
    }
    Ok(Exit::Done)
}

/// Text with no more bytes than the model has positions is all but sure to be taken, so the weights may load while it
/// is tokenised. Other prompts are checked before memory is spent on them.
fn are_short_text(prompts: &[Prompt], checkpoint: &Checkpoint) -> bool {
    prompts.iter().all(|prompt| matches!(prompt, Prompt::Text(text) if text.len() <= checkpoint.max_positions()))
}

/// 32 bits, so that it survives any JSON reader.
fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}

impl RunArgs {
    fn sampling(&self, seed: u64) -> Result<Option<Sampling>, Error> {
        let greedy = self.temperature.map_or(self.top_p.is_none(), |temperature| temperature == 0.0);
        let temperature = self.temperature.filter(|_| !greedy).unwrap_or(1.0);
        // Made for a greedy run too, so that a wrong --top-p never passes unnoticed.
        let sampling = Sampling::new(temperature, self.top_p.unwrap_or(1.0), seed)?;
        Ok((!greedy).then_some(sampling))
    }

    fn requests(
        &self,
        prompts: &[Prompt],
        checkpoint: &Checkpoint,
        sampling: Option<Sampling>,
    ) -> Result<Vec<Request>, Error> {
        let tokenizer = || {
            let model = self.model.display();
            let absent = || Error::input(format!("{model} has no tokenizer.json or GGUF vocabulary; use --prompt-ids"));
            checkpoint.tokenizer()?.ok_or_else(absent)
        };
        let template = self.chat.then(|| checkpoint.chat_template()).transpose()?;
        let request = |prompt: &Prompt| {
            let ids = match (prompt, &template) {
                (Prompt::Ids(ids), _) => ids.clone(),
                (Prompt::Text(text), Some(chat)) => tokenizer()?.encode_chat(chat, &[Message::new("user", text)])?,
                (Prompt::Text(text), None) => tokenizer()?.encode(text)?,
            };
            let request = Request::new(ids, self.max_tokens)
                .with_stop_tokens(if self.ignore_eos { &[] } else { checkpoint.stop_tokens() })
                .with_logprobs(self.best_logprobs() > 0);
            Ok(sampling.into_iter().fold(request, Request::with_sampling))
        };
        prompts.iter().map(request).collect()
    }

    fn best_logprobs(&self) -> usize {
        self.logprobs.unwrap_or(0)
    }
}
