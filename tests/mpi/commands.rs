//! Jobs that work.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use serde_json::Value;

use crate::job::{Ended, alone, local, split};

/// These have layers with a recurrent state.
const NOT_SPLIT: [&str; 4] = ["tiny-lfm2", "tiny-qwen3.5", "tiny-qwen3.5-moe", "tiny-qwen3-next"];

pub fn every_tiny_model_with_attention_passes_its_gate_on_two_ranks() {
    let lanes: Value = serde_json::from_slice(&fs::read("matrix/lanes.json").unwrap()).unwrap();
    let tiny =
        lanes["models"].as_array().unwrap().iter().filter(|it| it["name"].as_str().unwrap().starts_with("tiny-"));
    let tiny = Vec::from_iter(tiny);
    assert!(tiny.len() > 30);
    for model in tiny {
        let [name, path, goldens, rope] =
            ["name", "model", "goldens", "rope"].map(|key| model[key].as_str().unwrap_or("cache"));
        let ended = split(2, &format!("gate {path} --goldens {goldens} --rope {rope} --json"));
        match NOT_SPLIT.contains(&name) {
            true => ended.fails_with(&["cannot be split over 2 ranks: layer"]),
            false => ended.passes_on(2),
        }
    }
}

pub fn smollm2_passes_its_gate_on_three_ranks() {
    split(3, "gate HuggingFaceTB/SmolLM2-135M-Instruct --goldens goldens/smollm2-135m-instruct --json").passes_on(3);
}

#[cfg(feature = "metal")]
pub fn a_gate_and_the_collectives_pass_on_mlx() {
    split(2, "gate fixtures/tiny-mistral-4bit --goldens goldens/tiny-mistral-4bit --device mlx-cpu --json")
        .passes_on(2);
    assert_eq!(split(2, "conform --device mlx-cpu --json").json()["verdict"], "pass");
}

pub fn each_command_prints_once_and_agrees_with_one_process() {
    let run = "run fixtures/tiny-llama.gguf --prompt-ids 1,2,3 --max-tokens 8 --ignore-eos --strict --json";
    let tokens = |report: Value| report["outputs"][0]["token_ids"].as_array().unwrap().clone();
    assert_eq!(tokens(split(2, run).json()), tokens(alone(run).json()));

    let perplexity = "perplexity fixtures/tiny-llama --file docs/ci.md --context 64 --against cpu --json";
    let report = split(2, perplexity).json();
    assert!(report["against"]["kl_mean"].as_f64().unwrap() < 1e-4, "{report}");
    assert!(report["stats"]["bytes_to_peers"].as_u64().unwrap() > 0);

    assert_eq!(split(2, "diff fixtures/tiny-llama --json").json()["verdict"], "pass");
    let bench = split(2, "bench fixtures/tiny-llama --prefill 8 --decode 4 --json").json();
    assert!(bench["stats"]["bytes_to_peers"].as_u64().unwrap() > 0, "{bench}");
}

pub fn a_lane_with_ranks_is_recorded_and_checked() {
    let root = tempfile::tempdir().unwrap();
    let plan = r#"{"version": 1, "models": [{"name": "tiny", "model": "embedded:tiny-mistral"}],
        "lanes": [{"name": "cpu-2-ranks", "device": "cpu", "ranks": 2, "sources": ["kernel.c"]}]}"#;
    fs::create_dir(root.path().join("matrix")).unwrap();
    fs::write(root.path().join("matrix/lanes.json"), plan).unwrap();
    fs::File::create(root.path().join("kernel.c")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let matrix = format!("matrix --root {} --device cpu", root.path().display());
    assert_eq!(split(2, &format!("{matrix} --json")).json()["verdict"], "pass");
    assert_eq!(split(2, &format!("{matrix} --check --json")).json()["verdict"], "pass");
    assert!(fs::read_to_string(root.path().join("matrix.md")).unwrap().contains("cpu-2-ranks"));
    split(2, &format!("FAULT=keeps-its-own {matrix} --check")).fails_with(&["FAIL"]);
    alone(&format!("{matrix} --check")).fails_with(&["ranks"]);
}

pub fn each_rank_gets_its_own_device_option() {
    split(2, "run fixtures/tiny-llama --prompt-ids 1 --device-opt activations=type{rank}").fails_with(&["type0"]);
    let run = "run fixtures/tiny-llama --prompt-ids 1 --tensor-parallel 2";
    let second = format!("{run} --device-opt activations=type{{rank}}");
    Ended::of(&mut local(&[run, &second])).fails_with(&["rank 1: ", "type1"]);
}

pub fn a_server_answers_proves_and_ends_cleanly() {
    let serve = "serve fixtures/tiny-llama --port 0 --tensor-parallel 2 --rank-timeout 10";
    let mut job = local(&[serve; 2]).stdout(Stdio::piped()).spawn().unwrap();
    let ready = BufReader::new(job.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let address = ready.split("http://").nth(1).unwrap().split([' ', '/']).next().unwrap();
    let ask = |request: &str, body: &str| -> Value {
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        let headers = format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        write!(stream, "{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
    };
    // An idle server is not a stalled one.
    std::thread::sleep(std::time::Duration::from_secs(22));
    let completion = ask("POST /v1/completions", r#"{"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": true}"#);
    let proof = ask("GET /proof", "");
    rustix::process::kill_process(rustix::process::Pid::from_child(&job), rustix::process::Signal::TERM).unwrap();
    job.wait().unwrap();
    assert_eq!(completion["usage"]["completion_tokens"], 4, "{completion}");
    assert!(proof["holds"] == true && proof["stats"]["bytes_to_peers"].as_u64().unwrap() > 0, "{proof}");
    assert!(TcpStream::connect(address).is_err());
}
