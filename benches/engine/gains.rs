//! Prefix reuse and speculation on a chat model, each against the same engine without it.

use std::time::Instant;

use opsel_models::*;
use opsel_ops::*;

use crate::median;

const ROUNDS: usize = 3;
const SHARED: usize = 2000;
const ANSWER: usize = 128;
const SPECULATE: usize = 7;

const NOTICE: &str = "The harbour office opens at seven and closes at four. Boats longer than twelve metres must book a \
    berth two days ahead, and their skippers must show a certificate of insurance. Fuel is sold at the north quay, but \
    only while the tide is above the red mark. Visitors may leave a dinghy at the steps for one hour. Rubbish goes in \
    the green bins behind the chandlery, and old oil in the drum beside them. Swimming is not allowed anywhere inside \
    the wall. In a storm, the office keeps a watch on channel twelve all night, and the ferry does not run.";

/// The seconds until the first token and from there to the last, and the tokens.
fn time(engine: &mut Engine, request: &Request) -> Result<(f64, f64, Vec<u32>)> {
    let (start, mut first) = (Instant::now(), None);
    let done = engine.generate(std::slice::from_ref(request), |_| first = first.or(Some(start.elapsed())))?.remove(0);
    let first = first.unwrap_or_default();
    Ok((first.as_secs_f64(), (start.elapsed() - first).as_secs_f64(), done.token_ids))
}

pub fn run(model: &str) -> Result<()> {
    let checkpoint = Checkpoint::open(model)?;
    let tokenizer = checkpoint.tokenizer()?.ok_or_else(|| Error::input("the model has no tokenizer"))?;
    let context = Context::open(&ContextOptions::new("cpu"))?;
    let mut engine = Engine::load(
        &context,
        &checkpoint,
        &EngineOptions::default(),
        Capacity::new(2 * SHARED).kv_tokens(2 * SHARED),
    )?;

    let copy = format!("Copy this notice word for word, but change \"seven\" to \"eight\":\n\n{NOTICE}");
    let chats =
        ["Why is the sky blue?", "Give me some tips for a first week at a new job.", "Tell a story about a fox."];
    for question in [&*copy].into_iter().chain(chats) {
        let prompt = tokenizer.encode_chat(&checkpoint.chat_template()?, &[Message::new("user", question)])?;
        let request = Request::new(prompt, ANSWER).with_stop_tokens(checkpoint.stop_tokens());
        let before = engine.usage();
        let round = |_| {
            let mut with = |speculate| {
                engine.reschedule(|options| options.speculate(speculate), None)?;
                time(&mut engine, &request)
            };
            let ((_, plain, expected), (_, drafted, found)) = (with(0)?, with(SPECULATE)?);
            if found == expected { Ok(plain / drafted) } else { Err(Error::device("speculation changed the answer")) }
        };
        let (ratio, after) = (median((0..ROUNDS).map(round).collect::<Result<_>>()?), engine.usage());
        let [drafted, accepted] =
            [after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens]
                .map(|count| count / ROUNDS as u64);
        println!("{:.30}: decoding is {ratio:.2}× as fast, with {accepted} of {drafted} drafts right", question);
    }

    let shared: Vec<_> = tokenizer.encode(NOTICE)?.into_iter().cycle().take(SHARED).collect();
    engine.reschedule(|options| options, None)?;
    let mut ask = |question: &str| -> Result<f64> {
        Ok(time(&mut engine, &Request::new([&shared[..], &tokenizer.encode(question)?].concat(), 1))?.0)
    };
    let first = ask("\n\nWhen does the office open, and where can a visitor buy fuel for a boat?")?;
    let second = ask("\n\nWhat must the skipper of a long boat do before arriving in the harbour?")?;
    println!("after {SHARED} shared tokens, the first token comes {:.0}× sooner", first / second);
    Ok(())
}
