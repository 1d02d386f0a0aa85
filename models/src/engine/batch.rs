//! A ragged batch, in which each sequence starts and finishes on its own.

mod score;

use opsel_ops::{BlockTable, Error, Result, Sequence, Step};

use super::blocks::HeldBlocks;
use super::request::Choice;
use super::sampling::{Sampler, log_softmax};
use super::{Completion, Engine, FinishReason, KvGroup, Request, Token, Usage};

/// Requests that an engine is running. Dropping it abandons them.
pub struct Batch<'a> {
    engine: &'a mut Engine,
    requests: &'a [Request],
    /// Requests start in order. This is the first that has not.
    next: usize,
    running: Vec<Running>,
    completions: Vec<Completion>,
    failed: bool,
}

struct Running {
    request: usize,
    /// Tokens whose keys and values are in the cache.
    fed: usize,
    /// For each KV group.
    held: Vec<HeldBlocks>,
    /// The most blocks that it will hold in each group. Counting on these means that no sequence is ever evicted.
    reserved: Vec<usize>,
    sampler: Option<Sampler>,
    finished: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(engine: &'a mut Engine, requests: &'a [Request]) -> Result<Self> {
        Request::check_all(requests, &engine.spec)?;
        if let Some(short) = requests.iter().find(|request| request.prompt.len() <= engine.prompts_past) {
            let (prompt, past, longest) = (short.prompt.len(), engine.prompts_past, engine.positions);
            return Err(Error::input(format!(
                "`longrope` turns a sequence of over {past} tokens by other frequencies, so all sequences must stay \
                 within that or all prompts be longer; here a prompt has {prompt} tokens and a sequence up to {longest}"
            )));
        }
        engine.groups.iter_mut().for_each(|group| group.pool.reset());
        let completions =
            vec![Completion { token_ids: Vec::new(), finish_reason: FinishReason::Length }; requests.len()];
        let batch = Self { engine, requests, next: 0, running: Vec::new(), completions, failed: false };
        for request in requests {
            let (positions, planned) = (request.positions(&batch.engine.spec), batch.engine.positions);
            if positions > planned || batch.reserve(request).is_none() {
                return Err(Error::input(format!(
                    "a request with a prompt of {} tokens and {positions} positions is larger than the work that this \
                     engine was loaded for ({planned} positions)",
                    request.prompt.len()
                )));
            }
        }
        Ok(batch)
    }

    /// Runs one forward pass and returns its tokens, of which there are none in the middle of a long prompt. Returns
    /// `None` once every request has finished.
    pub fn step(&mut self) -> Result<Option<Vec<Token>>> {
        if self.failed {
            return Err(Error::input("this batch cannot go on after an error"));
        }
        self.admit();
        if self.running.is_empty() {
            return Ok(None);
        }
        self.advance().map(Some).inspect_err(|_| self.failed = true)
    }

    /// What the engine has done so far.
    pub fn usage(&self) -> Usage {
        self.engine.usage()
    }

    /// What each request has generated, in their order.
    pub fn into_completions(self) -> Vec<Completion> {
        self.completions
    }

    fn admit(&mut self) {
        while self.running.len() < self.engine.options.batch_limit(&self.engine.spec)
            && let Some(request) = self.requests.get(self.next)
            && let Some(reserved) = self.reserve(request)
        {
            if request.token_limit(&self.engine.spec) > 0 {
                let sampler = if let Choice::Sampled(how) = request.choice { Some(Sampler::new(how)) } else { None };
                let held = reserved.iter().map(|_| HeldBlocks::default()).collect();
                self.running.push(Running { request: self.next, fed: 0, held, reserved, sampler, finished: false });
            }
            self.next += 1;
        }
    }

    /// The blocks that `request` needs in each group, if the running sequences leave that many.
    fn reserve(&self, request: &Request) -> Option<Vec<usize>> {
        let reserve_in = |(index, group): (usize, &KvGroup)| {
            let needed = self.engine.options.peak_blocks(request, &self.engine.spec, group.paging);
            let taken: usize = self.running.iter().map(|running| running.reserved[index]).sum();
            (needed <= group.pool.capacity() - taken).then_some(needed)
        };
        self.engine.groups.iter().enumerate().map(reserve_in).collect()
    }

    fn advance(&mut self) -> Result<Vec<Token>> {
        let (step, yielding) = self.schedule()?;
        let needs_logits = |&index: &usize| self.requests[self.running[index].request].needs_logits();
        let output = self.engine.pass(&step, yielding.iter().any(needs_logits))?;
        let logits = output.logits.as_ref().map(|logits| logits.floats());
        let mut rows = logits.as_deref().unwrap_or_default().chunks(self.engine.spec.vocab_size);
        let choose = |(index, argmax)| self.choose(index, argmax, rows.next(), output.bad_logits);
        let tokens = yielding.into_iter().zip(output.argmax.iter().copied()).map(choose).collect();

        for finished in self.running.extract_if(.., |running| running.finished) {
            finished
                .held
                .into_iter()
                .zip(&mut self.engine.groups)
                .for_each(|(held, group)| held.release(&mut group.pool));
        }
        tokens
    }

    /// The next step: a token for each decoding sequence and up to a chunk of prompt tokens, oldest prompt first. With
    /// it come the indices of the running sequences that will yield a token.
    fn schedule(&mut self) -> Result<(Step, Vec<usize>)> {
        let prefilling = |running: &Running| running.fed < self.requests[running.request].prompt.len();
        let decoding_waits = self.engine.options.prefill_first && self.running.iter().any(prefilling);
        let mut prompt_budget = self.engine.options.prefill_chunk;
        let (mut sequences, mut yielding) = (Vec::new(), Vec::new());
        for (index, running) in self.running.iter_mut().enumerate() {
            let prompt = &self.requests[running.request].prompt;
            let tokens = match running.fed.checked_sub(prompt.len()) {
                None => {
                    let count = prompt_budget.min(prompt.len() - running.fed);
                    prompt_budget -= count;
                    &prompt[running.fed..][..count]
                }
                Some(_) if decoding_waits => &[],
                Some(generated) => &self.completions[running.request].token_ids[generated..],
            };
            if tokens.is_empty() {
                continue;
            }
            let sequence = running.feed(tokens, &mut self.engine.groups)?;
            let yields = running.fed >= prompt.len();
            sequences.push(sequence.with_logits(yields));
            yielding.extend(yields.then_some(index));
        }
        Ok((Step::new(sequences, self.engine.context.kv_block_size())?, yielding))
    }

    fn choose(&mut self, index: usize, argmax: u32, logits: Option<&[f32]>, bad_logits: bool) -> Result<Token> {
        let running = &mut self.running[index];
        let (request, completion) = (&self.requests[running.request], &mut self.completions[running.request]);
        let logprobs = logits.filter(|_| request.needs_logits()).map(|logits| {
            let mut row = logits.to_vec();
            log_softmax(&mut row);
            row
        });
        let id = match (&request.choice, running.sampler.as_mut().zip(logprobs.as_ref())) {
            (Choice::Forced(tokens), _) => tokens[completion.token_ids.len()],
            // One NaN or +∞ among the logits makes every log-prob NaN.
            _ if bad_logits || logprobs.as_ref().is_some_and(|row| row[0].is_nan()) => return Err(not_finite()),
            (_, Some((sampler, logprobs))) => sampler.sample(logprobs).ok_or_else(not_finite)?,
            _ if (argmax as usize) < self.engine.spec.vocab_size => argmax,
            _ => return Err(Error::device(format!("GreedyArgmax chose {argmax}, which is past the vocabulary"))),
        };
        completion.token_ids.push(id);
        if request.stop_tokens.contains(&id) {
            completion.finish_reason = FinishReason::Stop;
            running.finished = true;
        }
        running.finished |= completion.token_ids.len() == request.token_limit(&self.engine.spec);
        Ok(Token {
            request: running.request,
            id,
            argmax,
            logprobs: logprobs.filter(|_| request.logprobs),
            finish_reason: running.finished.then_some(completion.finish_reason),
        })
    }
}

fn not_finite() -> Error {
    Error::device(
        "a logit is NaN or not finite: a weight is, or a value has passed the range of the device's type (65,504 for \
         keys and values in f16); `opsel diff` names the call where that begins",
    )
}

impl Running {
    /// Gives back the blocks that have left the window, and takes those that `tokens` need.
    fn feed(&mut self, tokens: &[u32], groups: &mut [KvGroup]) -> Result<Sequence> {
        let (start, end) = (self.fed, self.fed + tokens.len());
        let table = |(held, KvGroup { paging, pool }): (&mut HeldBlocks, &mut KvGroup)| {
            held.slide_to(start, *paging, pool);
            if !held.grow_to(end, *paging, pool) {
                return Err(Error::device("the KV pool has run out of the blocks that were reserved"));
            }
            Ok(BlockTable::new(held.first(), held.blocks().collect()))
        };
        let tables = self.held.iter_mut().zip(groups).map(table).collect::<Result<_>>()?;
        self.fed = end;
        Ok(Sequence::new(tokens.to_vec(), start).with_block_tables(tables))
    }
}
