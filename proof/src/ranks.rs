//! The checks on a model that is split over ranks. Each rank proves and checks its own part, and answers rank 0.

use std::collections::BTreeMap;
use std::rc::Rc;

use opsel_models::{Checkpoint, Duty, Follower};
use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, ContextOptions, Error, Observer, Ranks, Result};
use serde::{Deserialize, Serialize};

use crate::diff::Checker;
use crate::{BackendProof, CaseStatus, ConformOptions};

/// What rank 0 wants of the others, beside passes.
#[derive(Serialize, Deserialize)]
pub(crate) enum Errand {
    /// Answer with the problems of the backend proof.
    Prove,
    /// Hold each call to the reference from now on, or stop that.
    CheckCalls(bool),
    /// Run the cases of the collectives, and answer with those that failed.
    Conform { op: Option<String>, case: Option<String>, seed: Option<u64>, large: bool },
    /// From now on, add these options to the device's, and load this model of the matrix.
    Lane { options: BTreeMap<String, String>, model: String },
}

impl Errand {
    /// Sends it, if `context` has ranks.
    pub(crate) fn send(&self, context: &Context) -> Result<()> {
        let Some(ranks) = context.ranks() else { return Ok(()) };
        Follower::ask(ranks, serde_json::to_string(self).map_err(garbled)?)
    }
}

/// The problems that the other ranks answer with, each under its rank's name. A missing answer is one too.
pub(crate) fn problems_of_others(context: &Context) -> Vec<String> {
    let of_rank = |(rank, answer): (usize, Vec<u8>)| {
        let problems = serde_json::from_slice(&answer).unwrap_or_else(|error| vec![garbled(error).to_string()]);
        problems.into_iter().map(move |problem: String| format!("rank {rank}: {problem}"))
    };
    match context.ranks().map_or(Ok(Vec::new()), |ranks| ranks.answers(&[])) {
        Ok(answers) => answers.into_iter().enumerate().skip(1).flat_map(of_rank).collect(),
        Err(error) => vec![format!("not every rank has answered: {error}")],
    }
}

/// The whole life of a rank other than 0: it does what rank 0 sends until that [dismisses](Follower::dismiss) it.
///
/// `open_model` gives this rank's checkpoint, or that of the named model of a matrix. After an error the others may be
/// waiting, so the caller must end the job.
pub fn follow(
    ranks: &Ranks,
    options: &ContextOptions,
    open_model: impl Fn(Option<&str>) -> Result<Checkpoint>,
) -> Result<()> {
    let (mut follower, own) = (Follower::new(ranks.clone()), options.clone().ranks(ranks.clone()));
    let (mut options, mut model, mut checker) = (own.clone(), None, None::<Rc<Checker>>);
    loop {
        let observers = || Vec::from_iter(checker.clone().map(|checker| checker as Rc<dyn Observer>));
        let duty = match follower.engine().map(|(context, ..)| context.clone()) {
            Some(context) => context.observing(observers(), || follower.next_duty()),
            None => follower.next_duty(),
        };
        if let Some(call) = checker.as_ref().and_then(|checker| checker.first_wrong()) {
            return Err(Error::device(format!("the first wrong call is\n{call}")));
        }
        let question = match duty? {
            Some(Duty::Asked(question)) => question,
            Some(Duty::Load(load)) => {
                match Context::open(&options.clone().fuse(load.fuses())) {
                    Ok(context) => {
                        let opened = open_model(model.as_deref()).map(|checkpoint| (context.clone(), checkpoint));
                        context.observing(observers(), || follower.load(load, opened))?;
                    }
                    Err(error) => follower.load(load, Err(error))?,
                }
                continue;
            }
            _ => return Ok(()),
        };
        let answer = |problems: Vec<String>| ranks.answers(&serde_json::to_vec(&problems).map_err(garbled)?).map(drop);
        match serde_json::from_str(&question).map_err(garbled)? {
            Errand::Prove => answer(match follower.engine() {
                Some((context, declared, usage)) => BackendProof::new(declared, usage, &context.stats()).problems,
                None => vec!["it has no engine".to_owned()],
            })?,
            Errand::CheckCalls(checks) => checker = checks.then(Rc::default),
            Errand::Conform { op, case, seed, large } => {
                let cases = case
                    .iter()
                    .fold(op.iter().fold(ConformOptions::default(), ConformOptions::op), ConformOptions::case);
                let context = Context::open(&options)?;
                let report = crate::conform::on_this_rank(
                    &context,
                    &seed.into_iter().fold(cases.large(large), ConformOptions::seed),
                )?;
                let failed = report.results.iter().filter(|result| result.status == CaseStatus::Failed);
                let failures =
                    Vec::from_iter(failed.map(|it| {
                        format!("{} fails {}: {}", it.op, it.case, it.reason.as_deref().unwrap_or_default())
                    }));
                // A case that fails ends early, so this rank cannot count on being in step with the others.
                if !failures.is_empty() {
                    return Err(Error::device(failures.join("\n")));
                }
                context.close().and_then(|()| answer(failures))?;
            }
            Errand::Lane { options: more, model: name } => {
                options = more.into_iter().fold(own.clone(), |options, (key, value)| options.device_option(key, value));
                model = Some(name);
            }
        }
    }
}

fn garbled(error: serde_json::Error) -> Error {
    Error::device(format!("a message between ranks is garbled: {error}"))
}
