//! Mistral's sliding window, at its edges.

use serde_json::json;

use crate::command::{Output, Run};
use crate::expected::{FULL, case};
use crate::form::Form;

/// What may differ between two orders of the same sums, in nats.
const ROUNDING: f64 = 0.01;

/// Runs the first `length` tokens of a decoded sequence as a prompt of its own, for each length, in one batch.
fn recompute(run: Run, decoded: &Output, lengths: impl Iterator<Item = usize>, chunk: &str) -> Vec<Output> {
    let sequence = [&decoded.prompt_ids[..], &decoded.token_ids].concat();
    let run = lengths.fold(run, |run, length| run.prompt_ids(&sequence[..length]));
    run.args(&["--prefill-chunk", chunk]).steps(1).outputs()
}

#[test]
fn decoding_equals_recomputation_at_every_position_and_chunk_size() {
    let (form, expected) = (Form::of("mistral"), case("window-8-sweep"));
    let decoded = form.run().prompt_ids(&expected.prompt_ids).steps(80).output();
    assert_eq!(decoded.token_ids, expected.token_ids);
    expected.check_output(&decoded, FULL);

    for chunk in ["1", "5", "8", "64"] {
        let outputs = recompute(form.run(), &decoded, 1..=80, chunk);
        assert_eq!(outputs.len(), 80);
        for (step, output) in outputs.iter().enumerate() {
            assert_eq!(output.token_ids, [decoded.token_ids[step]], "chunk {chunk}, step {step}");
            expected.check_step(step, &output.logprobs[0], FULL);
            for (whole, stepwise) in output.logprobs[0].iter().zip(&decoded.logprobs[step]) {
                let error = (whole.logprob - stepwise.logprob).abs();
                assert!(error <= ROUNDING, "chunk {chunk}, step {step}: {whole:?} against {stepwise:?}");
            }
        }
    }
}

#[test]
fn on_the_reference_decoding_equals_recomputation_bit_for_bit() {
    let form = Form::of("mistral");
    let run = || form.run().args(&["--device", "reference"]);
    let decoded = run().prompt_ids(&case("window-8-sweep").prompt_ids).steps(80).output();
    let lengths = [1, 8, 9, 10, 17, 33, 41, 80];
    for chunk in ["1", "5", "8", "64"] {
        let outputs = recompute(run(), &decoded, lengths.into_iter(), chunk);
        assert_eq!(outputs.len(), lengths.len());
        for (output, length) in outputs.iter().zip(lengths) {
            assert_eq!(output.logprobs[0], decoded.logprobs[length - 1], "chunk {chunk}, length {length}");
        }
    }
}

#[test]
fn a_window_longer_than_the_sequence_equals_no_window() {
    let expected = case("mistral-no-window");
    let logprobs = |form: &Form| form.run().prompt_ids(&expected.prompt_ids).steps(6).output().logprobs;
    let unwindowed = logprobs(&Form::of("mistral-no-window"));
    // The last step has 45 keys.
    for window in [45, 4096, 1_000_000_000_u64] {
        let form = Form::of("mistral-no-window").set(json!({"sliding_window": window}));
        form.assert_gives("mistral-no-window");
        assert_eq!(logprobs(&form), unwindowed, "window {window}");
    }
}

#[test]
fn a_window_of_4096_matches_transformers_after_6000_tokens() {
    Form::of("mistral").set(json!({"sliding_window": 4096})).assert_gives("window-4096");
}

/// On the direct path, so that both paths are checked at large positions.
#[test]
fn an_absent_window_is_4096() {
    let form = Form::of("mistral").unset("sliding_window");
    case("window-4096").check(form.run().args(&["--rope", "direct"]), FULL);
}

#[test]
fn a_null_window_sees_all_of_6000_tokens() {
    Form::of("mistral").set(json!({"sliding_window": null})).assert_gives("window-null");
}
