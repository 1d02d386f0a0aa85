//! Which files an id costs, from a hub on a loopback port. `models/src/hub/tests.rs` has the hubs that misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};

use serde_json::json;

use crate::command::Run;
use crate::expected::{FULL, case};
use crate::form::{CONFIG, Form, INDEX, SHARDS, WEIGHTS};
use crate::gguf;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const ID: &str = "example/tiny";

/// Serves a form as every model, and has an empty cache.
struct Hub {
    url: String,
    /// The last part of each path that was got.
    got: Receiver<String>,
    home: Form,
}

impl Hub {
    fn of(form: Form) -> Self {
        let (listener, (log, got)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
        let files = Vec::from_iter(fs::read_dir(form.folder()).unwrap().map(name).map(|name| (form.read(&name), name)));
        let siblings = Vec::from_iter(files.iter().map(|(_, name)| json!({"rfilename": name})));
        let listing = json!({"sha": COMMIT, "siblings": siblings}).to_string().into_bytes();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
                let request = Vec::from_iter(lines).remove(0);
                let name = Path::new(request.split(' ').nth(1).unwrap()).file_name().unwrap().to_str().unwrap();
                let etag = files.iter().position(|file| file.1 == name);
                let body = etag.map_or(&listing, |index| &files[index].0);
                let headers = format!("etag: {}\r\nx-repo-commit: {COMMIT}\r\nconnection: close", etag.unwrap_or(0));
                write!(stream, "HTTP/1.1 200 OK\r\n{headers}\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
                if request.starts_with("GET") {
                    log.send(name.to_owned()).unwrap();
                    stream.write_all(body).unwrap();
                }
            }
        });
        Self { url, got, home: Form::empty() }
    }

    fn run(&self, id: &str) -> Run {
        let run = Run::online(id).env("HF_ENDPOINT", &self.url).env("NO_PROXY", "127.0.0.1");
        run.env("HF_HUB_CACHE", self.home.folder()).env("HF_HUB_OFFLINE", "0").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    }

    /// Since the last call.
    fn weights_got(&self) -> Vec<String> {
        self.got.try_iter().filter(|name| name.ends_with(".safetensors") || name.ends_with(".gguf")).collect()
    }
}

#[test]
fn only_the_weights_that_are_read_are_downloaded_and_a_second_run_asks_for_nothing() {
    let sharded = || Form::of("mistral").shard(SHARDS).write("consolidated.safetensors", "unread");
    let tuned = Form::of("mistral").rename(WEIGHTS, "tuned.safetensors").write(WEIGHTS, "unread");
    for (form, expected) in [
        (sharded(), &SHARDS[..]),
        (sharded().write(WEIGHTS, Form::of("mistral").read(WEIGHTS)), &[WEIGHTS]),
        (tuned.set(json!({"transformers_weights": "tuned.safetensors"})), &["tuned.safetensors"]),
    ] {
        let hub = Hub::of(form);
        case("mistral").check(hub.run(ID), FULL);
        assert_eq!(hub.weights_got(), expected);
        hub.run(ID).args(&["--chat", "--prompt", "Hello"]).steps(1).output();
        assert_eq!(hub.got.try_iter().next(), None);
    }
}

#[test]
fn a_model_that_cannot_run_costs_no_weights() {
    let mistral = || Form::of("mistral");
    for (form, cause) in [
        (mistral().set(json!({"architectures": ["MambaForCausalLM"]})), "MambaForCausalLM"),
        (mistral().set(json!({"quantization_config": {"quant_method": "hqq"}})), "hqq"),
        (mistral().write("adapter_config.json", "{}"), "adapter_config.json"),
        (mistral().shard(SHARDS).write(INDEX, "{}"), "weight_map"),
        (mistral().delete(CONFIG).rename(WEIGHTS, "q4.gguf"), "example/tiny:FILE: q4.gguf"),
    ] {
        let hub = Hub::of(form);
        hub.run(ID).prompt_ids(&[1]).assert_refused(&[cause]);
        assert_eq!(hub.weights_got(), [""; 0], "{cause}");
    }
}

#[test]
fn a_gguf_file_at_a_revision_costs_its_own_parts() {
    let [(first, head), (second, tail)] = gguf::split();
    let hub = Hub::of(Form::of("mistral").write(first, head).write(second, tail).write("other.gguf", "unread"));
    case("llama").check(hub.run(&format!("{ID}@v2:{second}")), FULL);
    assert_eq!(Vec::from_iter(hub.got.try_iter()), ["v2", first, second]);
}
