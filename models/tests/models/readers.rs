//! Whatever a config or a tensor file holds, it runs or it is refused as bad input. It never panics.

use std::sync::LazyLock;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::{ErrorKind, Result};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::{fixture_config, fixture_weights, in_memory, reference, seeded, with};

const FIXTURES: [&str; 4] = ["tiny-mistral", "tiny-mistral-4bit", "tiny-llama", "tiny-qwen3"];
static WEIGHTS: LazyLock<[&[u8]; 4]> = LazyLock::new(|| FIXTURES.map(fixture_weights));

const CONFIG_KEYS: &str = "architectures model_type vocab_size hidden_size intermediate_size num_hidden_layers \
    num_attention_heads num_key_value_heads head_dim max_position_embeddings rms_norm_eps rope_theta rope_scaling \
    rope_parameters sliding_window use_sliding_window layer_types tie_word_embeddings hidden_act attention_bias \
    eos_token_id quantization quantization_config partial_rotary_factor original_max_position_embeddings";
const NESTED_KEYS: &str = "type rope_type rope_theta factor low_freq_factor high_freq_factor beta_fast beta_slow \
    original_max_position_embeddings attention_factor mscale mscale_all_dim truncate bits group_size mode lm_head";
const WORDS: &str = "linear llama3 yarn default affine silu mistral qwen3 LlamaForCausalLM sliding_attention BF16 \
    F32 U32 F4 I64";

fn word(words: &'static str) -> impl Strategy<Value = &'static str> {
    select(words.split_whitespace().collect::<Vec<_>>())
}

fn number() -> impl Strategy<Value = Value> {
    let sizes = vec![0, 1, 2, 3, 4, 8, 32, 64, 128, 1025, 1 << 24, u64::from(u32::MAX), 1 << 61, u64::MAX];
    let others = vec![-1.0, 0.5, 1.0, 1e-300, 1e-38, 3e38, 1e300];
    prop_oneof![2 => select(sizes).prop_map(Value::from), 1 => select(others).prop_map(Value::from)]
}

fn object(keys: &'static str, values: impl Strategy<Value = Value>, most: usize) -> impl Strategy<Value = Value> {
    proptest::collection::vec((word(keys), values), 1..=most).prop_map(Value::from_iter)
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        4 => number(),
        1 => word(WORDS).prop_map(Value::from),
        1 => any::<Option<bool>>().prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 4, |inner| {
        prop_oneof![proptest::collection::vec(inner.clone(), 0..3).prop_map(Value::from), object(NESTED_KEYS, inner, 4)]
    })
}

pub fn runs_or_is_refused(checkpoint: Result<Checkpoint>) -> Result<(), TestCaseError> {
    let requests = [Request::new(vec![0, 1], 2)];
    let outcome = checkpoint.and_then(|checkpoint| {
        Engine::load(&reference(), &checkpoint, &EngineOptions::default(), &requests)?.generate(&requests, |_| {})
    });
    // Settings that are valid can still make a logit overflow, which is a failure of the run.
    if let Some(error) = outcome.err().filter(|error| !error.to_string().starts_with("a logit is NaN or not finite")) {
        prop_assert_eq!(error.kind(), ErrorKind::Input, "{}", error);
    }
    Ok(())
}

fn split_header(file: &[u8]) -> (&[u8], &[u8]) {
    let (length, rest) = file.split_first_chunk().unwrap();
    rest.split_at(u64::from_le_bytes(*length) as usize)
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_values_in_the_config(fixture in 0..4_usize, changes in object(CONFIG_KEYS, value(), 2)) {
        runs_or_is_refused(in_memory(&with(fixture_config(FIXTURES[fixture]), changes), WEIGHTS[fixture]))?;
    }

    #[test]
    fn any_numbers_in_the_rope_scaling(kind in word("linear llama3 yarn"), changes in object(NESTED_KEYS, number(), 4)) {
        let scaling = with(json!({"factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "type": kind}), changes);
        let config = with(fixture_config(FIXTURES[0]), json!({"rope_scaling": scaling}));
        runs_or_is_refused(in_memory(&config, WEIGHTS[0]))?;
    }

    #[test]
    fn any_byte_in_the_config(place: Index, byte: u8) {
        let mut config = fixture_config(FIXTURES[1]).to_string().into_bytes();
        *place.get_mut(&mut config) = byte;
        runs_or_is_refused(Checkpoint::from_files([("config.json", &*config.leak()), ("model.safetensors", WEIGHTS[1])]))?;
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_refused(in_header: bool, place: Index) {
        let kept = place.index(if in_header { split_header(WEIGHTS[1]).0.len() } else { WEIGHTS[1].len() });
        let error = in_memory(&fixture_config(FIXTURES[1]), &WEIGHTS[1][..kept]).unwrap_err().to_string();
        prop_assert!(error.contains("model.safetensors: the file is cut off"), "{}", error);
    }
}

// Each of these cases leaks a copy of the smallest fixture.
proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_byte_in_a_tensor_header(place: Index, byte in prop_oneof![any::<u8>(), b'0'..=b'9']) {
        let mut file = WEIGHTS[1].to_vec();
        file[place.index(8 + split_header(WEIGHTS[1]).0.len())] = byte;
        runs_or_is_refused(in_memory(&fixture_config(FIXTURES[1]), file.leak()))?;
    }

    #[test]
    fn any_values_in_a_tensor_header(
        tensor: Index,
        field in word("dtype shape data_offsets"),
        value in prop_oneof![value(), (number(), number()).prop_map(|pair| json!(pair))],
    ) {
        let (header, data) = split_header(WEIGHTS[1]);
        let mut header: serde_json::Map<String, Value> = serde_json::from_slice(header).unwrap();
        let tensor = tensor.index(header.len());
        header.values_mut().nth(tensor).unwrap()[field] = value;
        let header = serde_json::to_vec(&header).unwrap();
        let file = [&(header.len() as u64).to_le_bytes()[..], &header, data].concat();
        runs_or_is_refused(in_memory(&fixture_config(FIXTURES[1]), file.leak()))?;
    }
}
