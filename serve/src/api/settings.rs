//! The fields that both kinds of completion take.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use opsel_models::{Penalties, Request, Sampling};
use serde_json::{Value, json};

use super::Fields;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::model::Model;
use crate::schema::Schema;

pub(crate) struct Settings {
    pub n: usize,
    pub max_tokens: usize,
    pub stream: Option<StreamOptions>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub schema: Option<Schema>,
    /// How many of the likeliest tokens go with each token's own log-prob.
    pub logprobs: Option<usize>,
    pub scores_prompt: bool,
    pub returns_token_ids: bool,
    is_length_asked_for: bool,
    ignore_eos: bool,
    sampler: Sampler,
    penalties: Penalties,
    logit_bias: Vec<(u32, f32)>,
    salt: Option<String>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct StreamOptions {
    pub usage_at_end: bool,
    pub usage_throughout: bool,
}

struct Sampler {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    seed: u64,
}

impl Settings {
    /// The endpoint has read the length that is `asked` for, has a `default` one, and sets what concerns log-probs.
    pub(super) fn take(fields: &mut Fields, model: &Model, asked: Option<usize>, default: usize) -> ApiResult<Self> {
        let mut stop_token_ids: Vec<u32> = fields.take("stop_token_ids")?.unwrap_or_default();
        check_listed(model, "stop_token_ids", &stop_token_ids)?;
        let stop = stop_strings(fields)?;
        // A special token has no text in an answer, so its spelling would never be found there.
        stop_token_ids.extend(stop.iter().filter_map(|text| model.tokenizer().special_id(text)));
        let salt: Option<String> = fields.take("cache_salt")?;
        check_words("cache_salt", salt.as_slice())?;
        Ok(Self {
            n: fields.count("n", 1..=limits::CHOICES)?.unwrap_or(1),
            max_tokens: asked.or(model.defaults.max_new_tokens).unwrap_or(default),
            is_length_asked_for: asked.is_some(),
            stream: stream_options(fields)?,
            stop,
            stop_token_ids,
            schema: response_format(fields)?,
            logprobs: None,
            scores_prompt: false,
            returns_token_ids: fields.flag("return_token_ids")?,
            ignore_eos: fields.flag("ignore_eos")?,
            sampler: Sampler::take(fields, model)?,
            penalties: penalties(fields, model)?,
            logit_bias: logit_bias(fields, model)?,
            salt,
        })
    }

    /// Holds the log-probs of so many `choices` to their limit. With no length asked for, it shortens them to fit.
    pub(super) fn limit_logprobs(&mut self, model: &Model, choices: usize) -> ApiResult<()> {
        let Some(top) = self.logprobs.filter(|_| self.stream.is_none()) else { return Ok(()) };
        let most = limits::ANSWER_LOGPROBS / (choices * (top + 1));
        if self.is_length_asked_for && self.max_tokens.min(model.positions) > most {
            let problem = format_args!("may be at most {most} with these log-probs, unless the answer is streamed");
            return Err(ApiError::field("max_tokens", problem));
        }
        self.max_tokens = self.max_tokens.min(most);
        Ok(())
    }

    /// The engine's request for the `choice`th continuation of `prompt`.
    pub(crate) fn request(&self, model: &Model, prompt: &[u32], choice: usize) -> ApiResult<Request> {
        let own_stops = if self.ignore_eos { &[] } else { model.checkpoint.stop_tokens() };
        // The last token is never fed, so it needs no position.
        let room = model.positions + 1 - prompt.len();
        let mut request = Request::new(prompt.to_vec(), self.max_tokens.min(room))
            .with_stop_tokens(&[own_stops, &self.stop_token_ids].concat())
            .with_logprobs(self.logprobs.is_some())
            .with_penalties(self.penalties)
            .with_logit_bias(self.logit_bias.clone());
        if self.sampler.temperature != 0.0 {
            request = request.with_sampling(self.sampler.sampling(choice)?);
        }
        if let Some(top) = self.logprobs.filter(|_| self.scores_prompt) {
            request = request.with_prompt_scores(top);
        }
        Ok(self.salt.iter().fold(request, |request, salt| request.with_salt(salt)))
    }
}

impl Sampler {
    fn take(fields: &mut Fields, model: &Model) -> ApiResult<Self> {
        let defaults = &model.defaults;
        let seed = match fields.value("seed") {
            // Clients of other servers ask for a random seed with -1.
            Some(seed) if seed != -1 => (seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))
                .ok_or_else(|| fields.error("seed", "must be an integer of 64 bits"))?,
            _ => RandomState::new().hash_one(()),
        };
        let top_k = match fields.take::<i64>("top_k")? {
            Some(..-1) => return Err(fields.error("top_k", "must be at least 1, or 0 or -1 for no limit")),
            given => given.map(|top_k| top_k.max(0) as usize),
        };
        let greedy = (defaults.do_sample == Some(false)).then_some(0.0);
        let sampler = Self {
            temperature: fields.take("temperature")?.or(greedy).or(defaults.temperature).unwrap_or(1.0),
            top_p: fields.take("top_p")?.or(defaults.top_p).unwrap_or(1.0),
            top_k: top_k.or(defaults.top_k).unwrap_or(0),
            min_p: fields.take("min_p")?.or(defaults.min_p).unwrap_or(0.0),
            seed,
        };
        // Checked for a greedy request too, so that a wrong value never passes unnoticed.
        sampler.sampling(0).map(|_| sampler)
    }

    /// The first choice has the request's own seed, as in `opsel run`.
    fn sampling(&self, choice: usize) -> ApiResult<Sampling> {
        let temperature = if self.temperature == 0.0 { 1.0 } else { self.temperature };
        Sampling::new(temperature, 1.0, 0).map_err(naming("temperature"))?;
        let sampling = Sampling::new(temperature, self.top_p, self.seed.wrapping_add(choice as u64));
        sampling.map_err(naming("top_p"))?.with_top_k(self.top_k).with_min_p(self.min_p).map_err(naming("min_p"))
    }
}

fn naming(field: &'static str) -> impl Fn(opsel_ops::Error) -> ApiError {
    move |error| ApiError::field(field, error)
}

fn penalties(fields: &mut Fields, model: &Model) -> ApiResult<Penalties> {
    let repetition = fields.take("repetition_penalty")?.or(model.defaults.repetition_penalty).unwrap_or(1.0);
    let penalties = Penalties::default().repetition(repetition).map_err(naming("repetition_penalty"))?;
    let presence = fields.take("presence_penalty")?.or(model.defaults.presence_penalty).unwrap_or(0.0);
    let penalties = penalties.presence(presence).map_err(naming("presence_penalty"))?;
    let frequency = fields.take("frequency_penalty")?.or(model.defaults.frequency_penalty).unwrap_or(0.0);
    // Far beyond any use, they would overflow the logits.
    if !(0.01..=100.0).contains(&repetition) {
        return Err(fields.error("repetition_penalty", "must be from 0.01 to 100"));
    }
    match [("presence_penalty", presence), ("frequency_penalty", frequency)].into_iter().find(|it| it.1.abs() > 100.0) {
        Some((name, _)) => Err(fields.error(name, "must be from -100 to 100")),
        None => penalties.frequency(frequency).map_err(naming("frequency_penalty")),
    }
}

fn logit_bias(fields: &mut Fields, model: &Model) -> ApiResult<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    check_listed(model, "logit_bias", &Vec::from_iter(biases.keys().copied()))?;
    if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(fields.error("logit_bias", "a bias is from -100 to 100"));
    }
    Ok(model.suppression.iter().copied().chain(biases).collect())
}

fn stop_strings(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let listed = fields.value("stop").map_or(json!([]), |stop| if stop.is_string() { json!([stop]) } else { stop });
    let mut stop: Vec<String> =
        serde_json::from_value(listed).map_err(|_| fields.error("stop", "must be a string or strings"))?;
    // Clients send an empty one to mean none.
    stop.retain(|text| !text.is_empty());
    if stop.len() > limits::STOP_STRINGS {
        return Err(fields.error("stop", format_args!("the limit is {} strings", limits::STOP_STRINGS)));
    }
    check_words("stop", &stop).map(|()| stop)
}

fn stream_options(fields: &mut Fields) -> ApiResult<Option<StreamOptions>> {
    let mut stream = StreamOptions::default();
    if let Some(mut options) = fields.object("stream_options")? {
        stream.usage_at_end = options.flag("include_usage")?;
        stream.usage_throughout = options.flag("continuous_usage_stats")?;
        // It pads events with a field that clients drop.
        options.flag("include_obfuscation")?;
        options.finish()?;
    }
    Ok(fields.flag("stream")?.then_some(stream))
}

fn response_format(fields: &mut Fields) -> ApiResult<Option<Schema>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let value: Option<Value> = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(json!({"type": "object"})),
        "json_schema" => {
            let mut named = format.object("json_schema")?.ok_or_else(|| format.error("json_schema", "is required"))?;
            let schema = named.require("schema")?;
            // The answer follows the schema strictly either way.
            ["name", "description", "strict"].into_iter().for_each(|label| drop(named.value(label)));
            named.finish().map(|()| Some(schema))?
        }
        _ => return Err(format.error("type", "must be text, json_object or json_schema")),
    };
    format.finish()?;
    Ok(value.map(|value| Schema { field: "response_format", value }))
}

fn check_listed(model: &Model, field: &str, ids: &[u32]) -> ApiResult<()> {
    if ids.len() > limits::LISTED_TOKENS {
        return Err(ApiError::field(field, format_args!("the limit is {} tokens", limits::LISTED_TOKENS)));
    }
    model.check_ids(field, ids.iter().copied())
}

fn check_words(field: &str, words: &[String]) -> ApiResult<()> {
    if words.iter().any(|word| word.len() > limits::WORD_BYTES) {
        return Err(ApiError::field(field, format_args!("a string has at most {} bytes", limits::WORD_BYTES)));
    }
    Ok(())
}
