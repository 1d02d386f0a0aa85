//! `run` and `bench` on the CPU: batches, sampling and what is reported.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures")).args(arguments.split_whitespace());
    command
}

fn stdout(arguments: &str) -> String {
    let output = command(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn report(arguments: &str) -> Value {
    serde_json::from_str(&stdout(&format!("{arguments} --json"))).unwrap()
}

fn prompt(len: usize) -> String {
    let ids: Vec<_> = (0..len).map(|index| ((len + index * index * 7 + index * 31) % 320).to_string()).collect();
    format!("--prompt-ids {}", ids.join(","))
}

/// The log-probs of an output's best token at each step.
fn best_logprobs(output: &Value) -> impl Iterator<Item = f64> {
    output["logprobs"].as_array().unwrap().iter().map(|step| step[0]["logprob"].as_f64().unwrap())
}

#[test]
fn a_prompt_has_the_same_logprobs_alone_in_a_batch_and_at_any_chunk_size() {
    let prompts = [70, 1, 17, 33].map(prompt);
    for model in ["tiny-mistral", "tiny-mistral-4bit", "tiny-qwen3"] {
        let run = |rest: &str| report(&format!("run {model} --max-tokens 12 --ignore-eos --logprobs 1 {rest}"));
        let alone = prompts.each_ref().map(|prompt| run(prompt)["outputs"][0].take());
        for chunk in [1, 5, 16, 512] {
            let batch = run(&format!("{} --prefill-chunk {chunk}", prompts.join(" ")));
            for (index, alone) in alone.iter().enumerate() {
                let batched = &batch["outputs"][index];
                assert_eq!(batched["token_ids"], alone["token_ids"], "{model}, chunk {chunk}");
                let errors: Vec<_> = best_logprobs(batched).zip(best_logprobs(alone)).map(|(a, b)| a - b).collect();
                assert!(errors.len() == 12 && errors.iter().all(|error| error.abs() < 0.01), "{model}: {errors:?}");
            }
        }
    }
}

#[test]
fn outputs_keep_the_order_of_both_kinds_of_prompt() {
    let run = "run tiny-llama --max-tokens 5 --prompt-ids 7,8 --prompt -a --prompt-ids 9";
    let outputs = report(run)["outputs"].take();
    assert_eq!([&outputs[0]["prompt_ids"], &outputs[2]["prompt_ids"]], [&json!([7, 8]), &json!([9])]);
    let printed = |index: usize| format!("--- prompt {}\n{}\n", index + 1, outputs[index]["text"].as_str().unwrap());
    assert_eq!(stdout(run), [0, 1, 2].map(printed).concat());
}

#[test]
fn without_a_tokenizer_ids_are_printed() {
    let run = "run tiny-mistral-32-layers --max-tokens 3 --ignore-eos --prompt-ids 7,8";
    assert_eq!(format!("[{}]", stdout(run).trim_end()), report(run)["outputs"][0]["token_ids"].to_string());
}

#[test]
fn sampling_is_repeated_by_its_seed_even_in_another_batch() {
    let run = |rest: &str| report(&format!("run tiny-llama --max-tokens 24 --ignore-eos --prompt-ids 5,6 {rest}"));
    let tokens = |rest: &str| run(rest)["outputs"][0]["token_ids"].take();
    let first = run("--temperature 1.5");
    let (seed, sampled) = (first["seed"].as_u64().unwrap(), &first["outputs"][0]["token_ids"]);
    assert_eq!(&tokens(&format!("--temperature 1.5 --seed {seed}")), sampled);
    assert_eq!(tokens("--top-p 0.9 --seed 1 --prompt-ids 9"), tokens("--top-p 0.9 --seed 1"));
    assert_ne!(tokens("--top-p 0.9 --seed 2"), tokens("--top-p 0.9 --seed 1"));

    let greedy = tokens("");
    assert_eq!(tokens("--temperature 0 --top-p 0.9"), greedy);
    assert_eq!(tokens("--temperature 2 --top-p 0.000001"), greedy);
}

#[test]
fn greedy_decoding_downloads_only_ids() {
    let report = report("run tiny-mistral --max-tokens 6 --ignore-eos --prompt-ids 1,2,3 --prompt-ids 4");
    assert_eq!(report["stats"]["bytes_to_host"], 2 * 6 * 4);
    assert_eq!(report["usage"]["forward_passes"], 6);
}

#[test]
fn a_run_ends_when_its_reader_has_left() {
    let mut run = command("run tiny-mistral --max-tokens 30000 --ignore-eos --prompt a --stats");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = run.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    let stats = String::from_utf8(output.stderr).unwrap();
    let passes = stats.lines().find(|line| line.starts_with("Embedding")).unwrap().split_whitespace().nth(3).unwrap();
    assert!(output.status.success() && passes.parse::<u32>().unwrap() < 1000, "{stats}");
}

#[test]
fn bench_does_the_work_that_it_reports() {
    let report = report("bench tiny-llama --prefill 20 --decode 16 --depth 32 --batch 3 --repetitions 2");
    let ops = report["stats"]["ops"].as_array().unwrap();
    let passes = ops.iter().find(|row| row["op"] == "Embedding").unwrap()["selections"].clone();
    // Decoding: a warm-up of 2, then twice the depth and 16 steps. Prefill: a warm-up, and twice more.
    assert_eq!(passes, 2 + 2 * (1 + 16) + 3);
    let spans = &report["decode"]["by_position"];
    assert_eq!([&spans[0]["first_position"], &spans[7]["last_position"]], [32, 47]);
    for test in ["prefill", "decode"] {
        assert_eq!(report[test]["samples"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn bench_refuses_work_that_is_empty_or_past_the_positions() {
    for (flags, cause) in [("--prefill 0 --decode 0", "nothing to time"), ("--depth 32768", "32768 positions")] {
        let output = command(&format!("bench tiny-llama {flags}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause));
    }
}

#[test]
fn reuse_preemption_and_speculation_change_no_token() {
    let prompts = [prompt(40), prompt(40), prompt(33), prompt(40)].join(" ");
    let run = |rest: &str| report(&format!("run tiny-llama --max-tokens 60 --ignore-eos {prompts} {rest}"));
    let plain = run("--no-prefix-cache");
    for (flags, count) in
        [("", "reused_tokens"), ("--kv-tokens 128", "preemptions"), ("--speculate 16", "drafted_tokens")]
    {
        let found = run(flags);
        assert_eq!((&found["outputs"], &plain["usage"][count]), (&plain["outputs"], &json!(0)), "{flags}");
        assert!(found["usage"][count].as_u64() > Some(0), "{flags}: {}", found["usage"]);
    }
    let output = command(&format!("run tiny-llama {prompts} --kv-tokens 64")).output().unwrap();
    assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("64 KV tokens"));
}

#[test]
fn a_stop_string_may_span_tokens_and_is_left_out() {
    let run = "run tiny-llama --max-tokens 40 --ignore-eos --prompt-ids 7,8 --json";
    let whole = report(run.trim_end_matches("--json"))["outputs"][0].take();
    let text = whole["text"].as_str().unwrap();
    let stop = String::from_iter(text.chars().skip(6).take(9));
    let output = command(run).args([format!("--stop={stop}"), "--stop=never there".to_owned()]).output().unwrap();
    let stopped = serde_json::from_slice::<Value>(&output.stdout).unwrap()["outputs"][0].take();
    assert_eq!([&stopped["text"], &stopped["finish_reason"]], [&text[..text.find(&stop).unwrap()], "stop"]);
    assert!(stopped["token_ids"].as_array().unwrap().len() < 25, "{stopped}");
}

#[test]
fn top_k_and_min_p_at_their_narrowest_are_greedy() {
    let tokens =
        |rest: &str| report(&format!("run tiny-llama --max-tokens 24 --prompt-ids 5,6 {rest}"))["outputs"].take();
    assert_eq!([tokens("--temperature 3 --top-k 1"), tokens("--temperature 3 --min-p 1")], [tokens(""), tokens("")]);
    assert_ne!(tokens("--top-k 40 --seed 1"), tokens(""));
}
