//! One device's scores for a text, a token at a time, so that two devices can be read side by side.

use std::collections::VecDeque;
use std::slice;
use std::time::{Duration, Instant};

use opsel_models::{Checkpoint, Engine, EngineOptions, Event, PromptScore, Request};
use opsel_ops::{Context, ErrorKind, Platform};

use crate::cli::Failure;

pub(super) struct Scorer<'a> {
    pub device: &'static str,
    engine: Engine,
    /// Those that have not begun.
    windows: slice::Iter<'a, Request>,
    /// What is left of the last pass.
    ready: VecDeque<PromptScore>,
    /// The tokens that have been given out, and the sum of their log-probs.
    count: usize,
    sum: f64,
    /// The time in its forward passes and their log-probs.
    pub spent: Duration,
}

impl<'a> Scorer<'a> {
    pub fn load(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        windows: &'a [Request],
    ) -> Result<Self, Failure> {
        let device = context.device_name();
        if context.info().platform == Platform::Mock {
            return Err(Failure::new(ErrorKind::Unavailable, format!("`{device}` is a mock, which computes nothing")));
        }
        let (engine, ready) = (Engine::load(context, checkpoint, options, windows)?, VecDeque::new());
        Ok(Self { device, engine, windows: windows.iter(), ready, count: 0, sum: 0.0, spent: Duration::ZERO })
    }

    /// The score of the text's next token.
    pub fn next(&mut self) -> Result<PromptScore, Failure> {
        let score = loop {
            match self.ready.pop_front() {
                Some(score) => break score,
                None => self.pass()?,
            }
        };
        (self.count, self.sum) = (self.count + 1, self.sum + f64::from(score.logprob));
        if score.logprob.is_finite() { Ok(score) } else { Err(self.not_finite()) }
    }

    /// The failure for the last token that was given out.
    pub fn not_finite(&self) -> Failure {
        let Self { count, device, .. } = self;
        let problem =
            format!("the logits for token {count} are not finite on `{device}`; `diff` names the first wrong op");
        Failure::new(ErrorKind::Failed, problem)
    }

    /// The mean negative log-prob so far.
    pub fn mean_nll_nats(&self) -> f64 {
        -self.sum / self.count as f64
    }

    fn pass(&mut self) -> Result<(), Failure> {
        if self.engine.is_idle() {
            let ended = || Failure::new(ErrorKind::Failed, "the engine scored fewer tokens than the text has");
            self.engine.submit(self.windows.next().ok_or_else(ended)?.clone())?;
        }
        let start = Instant::now();
        for event in self.engine.step()? {
            match event {
                Event::Scored { scores, .. } => self.ready.extend(scores),
                // A score that is not finite comes before its error, and tells where.
                Event::Failed { error, .. } if self.ready.iter().all(|it| it.logprob.is_finite()) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        self.spent += start.elapsed();
        Ok(())
    }
}
