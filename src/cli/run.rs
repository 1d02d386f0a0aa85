//! `opsel run`

mod prompts;
mod sampler;
mod transcript;

use std::path::PathBuf;

use clap::Args;
use opsel_models::{Checkpoint, Engine, Message, Request, Sampling, StopStrings, Usage};
use opsel_ops::{Error, Stats};
use serde::Serialize;

pub(super) use self::prompts::refuse_flag_as_prompt;
use self::prompts::{Prompt, Prompts};
use self::sampler::SamplerFlags;
use self::transcript::{Generated, Transcript};
use super::engine_flags::EngineFlags;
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
    /// End a text before this string, which may span tokens; may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    #[command(flatten)]
    sampler: SamplerFlags,
    #[command(flatten)]
    engine: EngineFlags,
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
    let (sampling, seed) = args.sampler.sampling()?.unzip();
    let stops = StopStrings::new(args.stop.clone())?;
    let prompts = args.prompts.read()?;
    opsel_ops::registry::device(flags.device_name())?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let options = args.engine.options(flags);

    let report = flags.with_context(|context| {
        args.record.around(context, || {
            let prepare = || args.requests(&prompts, &checkpoint, sampling);
            let (mut engine, requests) = if args.engine.kv_tokens.is_none() && are_short_text(&prompts, &checkpoint) {
                Engine::load_while(context, &checkpoint, &options, prepare)?
            } else {
                let requests = prepare()?;
                (Engine::load(context, &checkpoint, &options, args.engine.capacity(&requests))?, requests)
            };
            let mut transcript = Transcript::new(&requests, checkpoint.tokenizer()?, &stops, args.best_logprobs())?;
            let mut batch = engine.start(&requests)?;
            while let Some(tokens) = batch.step()? {
                for token in &tokens {
                    if transcript.push(token)? {
                        batch.stop(token.request);
                    }
                }
                if !out.is_json() {
                    transcript.print_news(out)?;
                    if out.reader_has_left() {
                        break;
                    }
                }
            }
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

impl RunArgs {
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
        if !self.stop.is_empty() && checkpoint.tokenizer()?.is_none() {
            return Err(Error::input(format!("--stop needs a tokenizer, which {} lacks", self.model.display())));
        }
        let (penalties, suppression) = (self.sampler.penalties(checkpoint)?, checkpoint.suppression()?);
        let request = |prompt: &Prompt| {
            if let Prompt::Text(text) = prompt {
                tokenizer()?.check_length(text, checkpoint.max_positions())?;
            }
            let ids = match (prompt, &template) {
                (Prompt::Ids(ids), _) => ids.clone(),
                (Prompt::Text(text), Some(chat)) => tokenizer()?.encode_chat(chat, &[Message::new("user", text)])?,
                (Prompt::Text(text), None) => tokenizer()?.encode(text)?,
            };
            let request = Request::new(ids, self.max_tokens)
                .with_stop_tokens(if self.ignore_eos { &[] } else { checkpoint.stop_tokens() })
                .with_penalties(penalties)
                .with_logit_bias(suppression.clone())
                .with_logprobs(self.best_logprobs() > 0);
            Ok(sampling.into_iter().fold(request, Request::with_sampling))
        };
        prompts.iter().map(request).collect()
    }

    fn best_logprobs(&self) -> usize {
        self.logprobs.unwrap_or(0)
    }
}
