//! `/v1/completions`, held to `opsel run` and to the oracle, and the proof over it.

use std::{fs, thread};

use serde_json::{Value, json};

use crate::server::{COMPLETIONS, MODEL, Server, model_with, run, with};

fn greedy() -> Value {
    json!({"prompt": "The tide", "temperature": 0, "max_tokens": 24, "ignore_eos": true, "return_token_ids": true})
}

#[test]
fn each_of_32_concurrent_answers_equals_that_of_run_alone_and_the_proof_holds() {
    // The second pool is too small for them all, so sequences are preempted.
    let servers = [&[][..], &["--kv-tokens", "256", "--prefill-chunk", "7", "--speculate", "3"]].map(Server::start);
    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for index in 0..32 {
        let (prompt, seed) = (format!("{}and {index}", "The tide comes in ".repeat(index % 5)), index.to_string());
        let (fields, flags): (_, &[_]) = match index % 4 {
            0 => (json!({}), &[]),
            1 => (json!({"temperature": 1, "seed": index}), &["--temperature", "1", "--seed", &seed]),
            2 => (json!({"repetition_penalty": 1.3}), &["--repetition-penalty", "1.3"]),
            _ => (
                json!({"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "seed": index}),
                &["--temperature", "0.8", "--top-p", "0.9", "--top-k", "20", "--min-p", "0.01", "--seed", &seed],
            ),
        };
        expected.push(run(MODEL, &[&["--prompt", &prompt, "--max-tokens", "40"], flags].concat()));
        requests.push(with(&with(&greedy(), json!({"prompt": prompt, "max_tokens": 40, "ignore_eos": false})), fields));
    }
    for server in &servers {
        thread::scope(|scope| {
            for (request, alone) in requests.iter().zip(&expected) {
                scope.spawn(move || {
                    let choice = server.post(COMPLETIONS, request).choice();
                    for field in ["token_ids", "text", "finish_reason"] {
                        assert_eq!(choice[field], alone[field], "{request}");
                    }
                });
            }
        });
        let proof = server.get("/proof").json();
        assert_eq!((&proof["holds"], &proof["problems"]), (&json!(true), &json!([])));
        let tokens: usize = expected.iter().map(|alone| alone["token_ids"].as_array().unwrap().len()).sum();
        assert!(proof["usage"]["forward_passes"].as_u64().unwrap() < tokens as u64, "they never shared a pass");
        assert_eq!(server.metric("opsel_generated_tokens_total"), tokens as f64);
        assert_eq!(server.metric("opsel_time_to_first_token_seconds_count"), 32.0);
        assert_eq!(server.metric("opsel_inter_token_seconds_count"), (tokens - 32) as f64);
    }
}

#[test]
fn the_proof_does_not_hold_before_any_work_or_with_a_provider_disabled() {
    let server = Server::start(&["--disable", "RmsNorm:*"]);
    assert!(server.get("/proof").json()["problems"][0].as_str().unwrap().contains("no forward pass ran"));
    server.post(COMPLETIONS, &greedy()).json();
    let proof = server.get("/proof").json();
    assert_eq!((&proof["holds"], &proof["missing"]), (&json!(false), &json!(["RmsNorm"])));
    assert!(proof["problems"][0].as_str().unwrap().contains("RmsNorm fell back"), "{proof}");
    assert_eq!(server.metric("opsel_proof_holds"), 0.0);
    // Two layers have four norms each, and one follows them, in each of 24 passes.
    assert_eq!(server.metric(r#"opsel_op_fallbacks_total{op="RmsNorm",provider="host"}"#), 9.0 * 24.0);
}

#[test]
fn an_echoed_prompt_has_the_log_probs_of_the_oracle() {
    let goldens: Value = serde_json::from_slice(&fs::read("goldens/tiny-qwen3/goldens.json").unwrap()).unwrap();
    let golden = &goldens["prompts"][0];
    let [prompt, tokens] = ["prompt_ids", "token_ids"].map(|ids| golden[ids].as_array().unwrap().clone());
    let ids = [&prompt[..], &tokens].concat();
    let request = json!({"prompt": [ids], "echo": true, "logprobs": 1, "max_tokens": 0});
    let server = Server::start(&["--prefill-chunk", "5"]);
    let logprobs = server.post(COMPLETIONS, &request).choice()["logprobs"].take();
    let own = logprobs["token_logprobs"].as_array().unwrap();
    assert!(own.len() == prompt.len() + tokens.len() && own[0].is_null() && logprobs["top_logprobs"][0].is_null());
    for (step, found) in own[prompt.len()..].iter().enumerate() {
        let expected = golden["top_logprobs"][step][0].as_f64().unwrap();
        assert!((found.as_f64().unwrap() - expected).abs() < 0.02, "{found} is not {expected}");
        assert_eq!(
            Vec::from_iter(logprobs["top_logprobs"][prompt.len() + step].as_object().unwrap().values()),
            [found]
        );
    }
}

#[test]
fn an_echo_gives_each_token_its_offset_and_no_two_tokens_one_name() {
    let server = Server::start(&[]);
    let request = with(&greedy(), json!({"prompt": "aé<s>b", "echo": true, "logprobs": 20, "max_tokens": 2}));
    let choice = server.post(COMPLETIONS, &request).choice();
    assert!(choice["text"].as_str().unwrap().starts_with("aé<s>b"));
    let column = |name: &str| choice["logprobs"][name].as_array().unwrap();
    assert_eq!(column("tokens")[..5], ["a", "bytes:\\xc3", "bytes:\\xa9", "<s>", "b"]);
    assert_eq!(column("text_offset")[..6], [0, 1, 1, 2, 5, 6]);
    assert!(column("top_logprobs")[1..].iter().all(|top| top.as_object().unwrap().len() >= 20));

    let only_echo = server.post(COMPLETIONS, &json!({"prompt": "a", "echo": true, "max_tokens": 0})).choice();
    assert_eq!((&only_echo["text"], &only_echo["finish_reason"]), (&json!("a"), &json!("length")));
    let one = server.post(COMPLETIONS, &json!({"prompt": [9], "echo": true, "logprobs": 0, "max_tokens": 0})).choice();
    assert_eq!(one["logprobs"]["token_logprobs"], json!([null]));
}

#[test]
fn choices_are_numbered_by_prompt_and_a_stream_has_the_same_text_and_usage() {
    let server = Server::start(&[]);
    let request = with(&greedy(), json!({"prompt": ["a", "The tide"], "n": 2, "temperature": 1, "seed": 7}));
    let whole = server.post(COMPLETIONS, &request).json();
    let options = json!({"stream": true, "stream_options": {"include_usage": true}});
    let mut events = server.post(COMPLETIONS, &with(&request, options)).events();
    let last = events.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole["usage"]));
    assert_eq!(whole["usage"]["completion_tokens"], 96);
    for (index, (prompt, seed)) in
        [("a", "7"), ("a", "8"), ("The tide", "7"), ("The tide", "8")].into_iter().enumerate()
    {
        let flags = ["--prompt", prompt, "--seed", seed, "--temperature", "1", "--max-tokens", "24", "--ignore-eos"];
        let parts = events.iter().map(|event| &event["choices"][0]).filter(|part| part["index"] == index);
        let streamed: String = parts.map(|part| part["text"].as_str().unwrap()).collect();
        assert_eq!(run(MODEL, &flags)["text"], streamed);
        assert_eq!(whole["choices"][index]["text"], streamed);
    }
}

#[test]
fn an_answer_ends_at_a_stop_string_a_stop_token_or_the_last_position() {
    let server = Server::start(&["--max-positions", "64"]);
    // Only these letters are likely, so the text is known to have them.
    let letters = server.post("/tokenize", &json!({"prompt": "XQZ"})).json()["tokens"].take();
    let bias = Value::from_iter(letters.as_array().unwrap().iter().map(|id| (id.to_string(), 100)));
    let request = with(&greedy(), json!({"logit_bias": bias, "temperature": 4, "seed": 1}));
    let whole = server.post(COMPLETIONS, &request).choice();
    let text = whole["text"].as_str().unwrap();
    assert!(text.len() == 24 && text.chars().all(|char| "XQZ".contains(char)), "{text}");

    let (stop, start) = (&text[10..14], text.find(&text[10..14]).unwrap());
    let stopped = server.post(COMPLETIONS, &with(&request, json!({"stop": ["never", stop]}))).json();
    assert_eq!([&stopped["choices"][0]["text"], &stopped["choices"][0]["finish_reason"]], [&text[..start], "stop"]);
    assert_eq!(stopped["usage"]["completion_tokens"], start + 4);
    let held_back = with(&request, json!({"stop": format!("{}!", &text[20..])}));
    assert_eq!(server.post(COMPLETIONS, &held_back).choice()["text"], text);
    let by_token = server.post(COMPLETIONS, &with(&request, json!({"stop_token_ids": [letters[0]]}))).choice();
    assert_eq!(by_token["text"], text[..text.find('X').unwrap()]);

    let long = server.post(COMPLETIONS, &with(&request, json!({"prompt": vec![9; 60], "max_tokens": u64::MAX}))).json();
    assert_eq!(
        (&long["usage"]["completion_tokens"], &long["choices"][0]["finish_reason"]),
        (&json!(5), &json!("length"))
    );
}

#[test]
fn a_prefix_is_reused_only_under_the_same_salt() {
    let server = Server::start(&[]);
    let cached = |salt: Value| {
        let request = json!({"prompt": Vec::from_iter(10..139), "max_tokens": 1, "cache_salt": salt});
        server.post(COMPLETIONS, &request).json()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!([json!("a"), json!("b"), Value::Null, json!("a"), Value::Null].map(cached), [0, 0, 0, 128, 128]);
    assert_eq!(server.metric("vllm:prefix_cache_hits_total"), 256.0);
    assert_eq!(server.metric("vllm:prefix_cache_queries_total"), 5.0 * 129.0);
}

#[test]
fn what_a_request_leaves_out_comes_from_the_generation_config() {
    let config =
        r#"{"do_sample": true, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.2, "max_new_tokens": 9}"#;
    let model = model_with(&[("generation_config.json", config)]);
    let server = Server::of(&model, &[]);
    let request = json!({"prompt": "a", "seed": 3, "ignore_eos": true, "return_token_ids": true});
    let flags = ["--prompt", "a", "--seed", "3", "--ignore-eos", "--max-tokens", "9", "--repetition-penalty", "1.2"];
    for (fields, own) in [(json!({}), ["0.7", "5"]), (json!({"temperature": 2, "top_k": 50}), ["2", "50"])] {
        let alone = run(MODEL, &[&flags[..], &["--temperature", own[0], "--top-k", own[1]]].concat());
        assert_eq!(server.post(COMPLETIONS, &with(&request, fields)).choice()["token_ids"], alone["token_ids"]);
    }
}

#[test]
fn no_bias_brings_back_a_token_that_the_generation_config_suppresses() {
    let model = model_with(&[("generation_config.json", r#"{"suppress_tokens": [9]}"#)]);
    let request = with(&greedy(), json!({"logit_bias": {"9": 100, "10": 50}, "max_tokens": 2}));
    assert_eq!(Server::of(&model, &[]).post(COMPLETIONS, &request).choice()["token_ids"], json!([10, 10]));
}

#[test]
fn the_tokenizer_is_served_too() {
    let server = Server::of("fixtures/tiny-llama", &[]);
    let tokens = |request| server.post("/tokenize", &request).json()["tokens"].take();
    let ids = run("fixtures/tiny-llama", &["--prompt", "The tide"])["prompt_ids"].take();
    assert_eq!(tokens(json!({"prompt": "The tide"})), ids);
    assert_eq!(tokens(json!({"prompt": "The tide", "add_special_tokens": false})), json!(ids.as_array().unwrap()[1..]));
    assert_eq!(server.post("/detokenize", &json!({"tokens": ids})).json()["prompt"], "<s>The tide");
    assert_eq!(server.get("/tokenizer_info").json()["eos_token"], "</s>");
    assert_eq!(server.get("/v1/models").json()["data"][0]["id"], "fixtures/tiny-llama");
}
