//! An engine whose model is split over ranks. Rank 0 has the scheduler, and the others run the passes that it sends.

mod agreement;
mod follower;
mod order;
mod part;

use std::sync::atomic::{AtomicU64, Ordering};

use opsel_ops::{Context, Error, GreedyArgmax, HostTensor, Ranks, Result, Shape};

use super::EngineOptions;
use super::memory::Place;
use super::plan::Plan;
use super::runner::{PassOutput, Runner};
use super::scheduler::Pass;
use crate::{Checkpoint, RopePath};
pub use agreement::agree;
pub use follower::{Duty, Follower, Load};
use order::Order;
pub(super) use part::Part;

/// Rank 0's hold on the engine that the other ranks have loaded for it.
pub(super) struct Leader {
    ranks: Ranks,
    engine: u64,
}

impl Leader {
    /// Has every rank load its part.
    pub fn load(
        ranks: &Ranks,
        (context, checkpoint, options): (&Context, &Checkpoint, &EngineOptions),
        part: Part,
        plan: &Plan,
    ) -> Result<(Self, Runner)> {
        static ENGINES: AtomicU64 = AtomicU64::new(0);
        let (engine, is_direct) = (ENGINES.fetch_add(1, Ordering::Relaxed), options.rope == RopePath::Direct);
        Order::Load(Load { engine, plan: plan.clone(), is_direct, fuses: context.fuses() }).send(ranks)?;
        let runner = load_together(ranks, Ok((context, checkpoint, part)), options, plan)?;
        Ok((Self { ranks: ranks.clone(), engine }, runner))
    }

    pub fn run(&self, runner: &mut Runner, pass: &Pass) -> Result<PassOutput> {
        Order::pass(self.engine, pass).send(&self.ranks)?;
        let answers = run_and_answer(runner, pass).inspect_err(|_| self.ranks.fall_out_of_step())?;
        merge(&answers, &runner.part, pass)
    }

    pub fn clear(&self, place: Place) -> Result<()> {
        Order::Clear(self.engine, place).send(&self.ranks)
    }
}

/// What every rank does for a load. If one cannot, each returns the error that names it, and they are still in step.
fn load_together(
    ranks: &Ranks,
    opened: Result<(&Context, &Checkpoint, Part)>,
    options: &EngineOptions,
    plan: &Plan,
) -> Result<Runner> {
    let (context, checkpoint, part) = agreement::all_succeed(ranks, opened)?;
    agree(ranks, &agreement::facts(context, checkpoint))?;
    agreement::all_succeed(ranks, Runner::load(context, checkpoint, options, part, plan))
}

/// Runs a pass, and tells rank 0 of each row's best token and its logit. The other logits go only if it needs them.
fn run_and_answer(runner: &mut Runner, pass: &Pass) -> Result<Vec<Vec<f32>>> {
    let (PassOutput { argmax, logits }, tokens) = (runner.run(pass, true)?, runner.part.tokens.clone());
    let logits = logits.as_ref().map(HostTensor::floats).unwrap_or_default();
    let best = |(id, row): (u32, &[f32])| match row.get(id as usize) {
        Some(&logit) => [f32::from_bits(id + tokens.start as u32), logit],
        None => [f32::from_bits(GreedyArgmax::NO_TOKEN), f32::NAN],
    };
    let mut answer: Vec<_> = argmax.into_iter().zip(logits.chunks(tokens.len())).flat_map(best).collect();
    answer.extend(logits.iter().filter(|_| pass.needs_logits));
    let floats = answer.len() + pass.step.rows() * runner.part.floats_to_peers;
    runner.usage.bytes_for_peers += (floats * size_of::<f32>()) as u64;
    runner.context.answers(&answer)
}

fn merge(answers: &[Vec<f32>], part: &Part, pass: &Pass) -> Result<PassOutput> {
    let (rows, vocab_size) = (pass.step.logit_rows().len(), part.spec.vocab_size);
    let expected = 2 * rows * answers.len() + if pass.needs_logits { rows * vocab_size } else { 0 };
    if answers.iter().map(Vec::len).sum::<usize>() != expected || answers.iter().any(|answer| answer.len() < 2 * rows) {
        return Err(Error::device("the ranks' logits do not make up the vocabulary"));
    }
    let best = |row: usize| {
        let bests = answers.iter().map(|answer| (answer[2 * row].to_bits(), answer[2 * row + 1]));
        // A row that is not finite on one rank is not finite. Otherwise the lowest token wins a tie.
        let better = |best: (u32, f32), next: (u32, f32)| if next.1.is_nan() || next.1 > best.1 { next } else { best };
        bests.reduce(better).map_or(GreedyArgmax::NO_TOKEN, |(id, _)| id)
    };
    let whole_row = |row: usize| {
        answers
            .iter()
            .map(|answer| &answer[2 * rows..])
            .flat_map(move |own| &own[row * (own.len() / rows)..][..own.len() / rows])
    };
    let logits =
        || HostTensor::from_f32(Shape::new(rows, vocab_size), (0..rows).flat_map(whole_row).copied().collect());
    Ok(PassOutput { argmax: (0..rows).map(best).collect(), logits: pass.needs_logits.then(logits).transpose()? })
}
