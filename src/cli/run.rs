//! `opsel run`

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use opsel_models::{
    Checkpoint, Engine, EngineOptions, FinishReason, Message, Request, Sampling, TextStream, Token, Tokenizer, Usage,
};
use opsel_ops::{Error, Stats};
use serde::Serialize;

use super::record::RecordFlags;
use super::{DeviceFlags, Exit, Failure, Output};

#[derive(Args)]
pub(super) struct RunArgs {
    /// A folder, a GGUF file, or a Hugging Face id
    model: PathBuf,
    #[command(flatten)]
    prompts: Prompts,
    /// Make each --prompt a user's turn in the model's chat template
    #[arg(long, requires = "prompt")]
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

#[derive(Args)]
#[group(required = true, multiple = true)]
struct PromptFlags {
    /// The text to continue; repeat it for a batch
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", allow_hyphen_values = true, value_parser = token_ids)]
    prompt_ids: Vec<Prompt>,
}

#[derive(Clone)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

/// Both kinds of prompt in the order of the command line, which a derived parser loses.
struct Prompts(Vec<Prompt>);

impl Prompts {
    /// Text with no more bytes than the model has positions is all but sure to be taken, so the weights may load while
    /// it is tokenised. Other prompts are checked before memory is spent on them.
    fn are_short_text(&self, checkpoint: &Checkpoint) -> bool {
        self.0.iter().all(|prompt| matches!(prompt, Prompt::Text(text) if text.len() <= checkpoint.max_positions()))
    }
}

impl FromArgMatches for Prompts {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let PromptFlags { prompt, prompt_ids } = PromptFlags::from_arg_matches(matches)?;
        let places = ["prompt", "prompt_ids"].into_iter().flat_map(|flag| matches.indices_of(flag)).flatten();
        let mut placed: Vec<_> = places.zip(prompt.into_iter().map(Prompt::Text).chain(prompt_ids)).collect();
        placed.sort_by_key(|(place, _)| *place);
        Ok(Self(placed.into_iter().map(|(_, prompt)| prompt).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|prompts| *self = prompts)
    }
}

impl Args for Prompts {
    fn augment_args(command: Command) -> Command {
        PromptFlags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        PromptFlags::augment_args_for_update(command)
    }
}

fn token_ids(text: &str) -> Result<Prompt, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty; it needs at least one token".to_owned());
    }
    let id = |id: &str| id.trim().parse().map_err(|_| format!("{id:?} is not a token id in any vocabulary"));
    text.split(',').map(id).collect::<Result<_, _>>().map(Prompt::Ids)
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

#[derive(Serialize)]
struct Generated {
    prompt_ids: Vec<u32>,
    token_ids: Vec<u32>,
    text: String,
    finish_reason: FinishReason,
    logprobs: Vec<Vec<Logprob>>,
}

#[derive(Serialize)]
struct Logprob {
    id: u32,
    logprob: f32,
}

pub(super) fn run(args: &RunArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let seed = args.seed.unwrap_or_else(random_seed);
    let sampling = args.sampling(seed)?;
    if args.prompts.0.iter().any(|prompt| matches!(prompt, Prompt::Text(text) if text.is_empty())) {
        return Err(Failure::input("the prompt is empty; it needs at least one character"));
    }
    opsel_ops::registry::device(flags.device_name())?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let options = flags.engine_options().prefill_chunk(args.prefill_chunk);

    let report = flags.with_context(|context| {
        args.record.around(context, || {
            let prepare = || args.requests(&checkpoint, sampling);
            let (mut engine, requests) = if args.prompts.are_short_text(&checkpoint) {
                Engine::load_while(context, &checkpoint, &options, prepare)?
            } else {
                let requests = prepare()?;
                (Engine::load(context, &checkpoint, &options, &requests)?, requests)
            };
            let mut transcript = Transcript::new(&requests, checkpoint.tokenizer()?, args)?;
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

    fn requests(&self, checkpoint: &Checkpoint, sampling: Option<Sampling>) -> Result<Vec<Request>, Error> {
        let template = self.chat.then(|| checkpoint.chat_template()).transpose()?;
        let tokenizer = || {
            let model = self.model.display();
            let absent = || Error::input(format!("{model} has no tokenizer.json; add it, or use --prompt-ids"));
            checkpoint.tokenizer()?.ok_or_else(absent)
        };
        let request = |prompt: &Prompt| {
            let ids = match (prompt, &template) {
                (Prompt::Ids(ids), _) => ids.clone(),
                (Prompt::Text(text), None) => tokenizer()?.encode(text)?,
                (Prompt::Text(text), Some(template)) => {
                    tokenizer()?.encode_chat(template, &[Message::new("user", text)])?
                }
            };
            let request = Request::new(ids, self.max_tokens)
                .with_stop_tokens(if self.ignore_eos { &[] } else { checkpoint.stop_tokens() })
                .with_logprobs(self.best_logprobs() > 0);
            Ok(sampling.into_iter().fold(request, Request::with_sampling))
        };
        self.prompts.0.iter().map(request).collect()
    }

    fn best_logprobs(&self) -> usize {
        self.logprobs.unwrap_or(0)
    }
}

/// What the prompts have generated so far. It prints them in order: the first streams, and each later one catches up
/// when the one before it ends.
struct Transcript<'a> {
    outputs: Vec<Generated>,
    /// Gone once a sequence has ended. Without a tokenizer there are none, and ids are printed.
    streams: Vec<Option<TextStream<'a>>>,
    ended: Vec<bool>,
    unprinted: Vec<String>,
    printing: usize,
    best_logprobs: usize,
}

impl<'a> Transcript<'a> {
    fn new(requests: &[Request], tokenizer: Option<&'a Tokenizer>, args: &RunArgs) -> Result<Self, Error> {
        let output = |request: &Request| Generated {
            prompt_ids: request.prompt().to_vec(),
            token_ids: Vec::new(),
            text: String::new(),
            finish_reason: FinishReason::Length,
            logprobs: Vec::new(),
        };
        let heading = |number| if requests.len() > 1 { format!("--- prompt {number}\n") } else { String::new() };
        let stream = |request: &Request| tokenizer.map(|text| text.stream().after(request.prompt())).transpose();
        Ok(Self {
            outputs: requests.iter().map(output).collect(),
            streams: requests.iter().map(stream).collect::<Result<_, _>>()?,
            ended: vec![false; requests.len()],
            unprinted: (1..=requests.len()).map(heading).collect(),
            printing: 0,
            best_logprobs: args.best_logprobs(),
        })
    }

    fn push(&mut self, token: &Token) -> Result<(), Error> {
        let index = token.request;
        let (output, stream, unprinted) =
            (&mut self.outputs[index], &mut self.streams[index], &mut self.unprinted[index]);
        let known = output.text.len();
        match stream {
            Some(stream) => output.text += &stream.push(token.id)?,
            None if output.token_ids.is_empty() => *unprinted += &token.id.to_string(),
            None => *unprinted += &format!(",{}", token.id),
        }
        if let Some(stream) = stream.take_if(|_| token.finish_reason.is_some()) {
            output.text += &stream.finish()?;
        }
        *unprinted += &output.text[known..];
        output.token_ids.push(token.id);
        if self.best_logprobs > 0 {
            let best = token.top_logprobs(self.best_logprobs);
            if best.iter().any(|(_, logprob)| logprob.is_nan()) {
                return Err(Error::device("the logits are not numbers; `diff` names the call where that begins"));
            }
            output.logprobs.push(best.into_iter().map(|(id, logprob)| Logprob { id, logprob }).collect());
        }
        if let Some(reason) = token.finish_reason {
            output.finish_reason = reason;
            self.ended[index] = true;
        }
        Ok(())
    }

    fn print_news(&mut self, out: &mut Output) -> Result<(), Failure> {
        while let Some(unprinted) = self.unprinted.get_mut(self.printing) {
            out.text(&std::mem::take(unprinted))?;
            if !self.ended[self.printing] {
                break;
            }
            out.text("\n")?;
            for (step, best) in self.outputs[self.printing].logprobs.iter().enumerate() {
                let entries: Vec<_> =
                    best.iter().map(|Logprob { id, logprob }| format!("{id}: {logprob:.4}")).collect();
                out.text(&format!("step {step}  {}\n", entries.join("  ")))?;
            }
            self.printing += 1;
        }
        Ok(())
    }
}
