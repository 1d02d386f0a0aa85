//! Starts a server on a free port of loopback, and speaks HTTP to it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const MODEL: &str = "fixtures/tiny-qwen3";
pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const HEADERS: &str = "Host: localhost\r\nContent-Type: application/json\r\n";
/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn opsel(command: &str, model: impl AsRef<OsStr>, args: &[&str]) -> Command {
    let mut opsel = Command::new(env!("CARGO_BIN_EXE_opsel"));
    opsel.arg(command).arg(model).args(args).args(["--threads", "1"]).env_remove("OPSEL_API_KEY");
    opsel
}

/// The first output of `opsel run`.
pub fn run(model: impl AsRef<OsStr>, args: &[&str]) -> Value {
    let output = opsel("run", model, args).arg("--json").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["outputs"][0].take()
}

/// A copy of [`MODEL`] with these files in it.
pub fn model_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(MODEL).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

/// A request that runs until it is stopped.
pub fn endless() -> Value {
    json!({"prompt": [5, 6], "max_tokens": 30_000, "ignore_eos": true, "stream": true})
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came about that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub struct Server {
    child: Child,
    address: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Server {
    pub fn start(args: &[&str]) -> Self {
        Self::of(Path::new(MODEL), args)
    }

    pub fn of(model: impl AsRef<Path>, args: &[&str]) -> Self {
        Self::spawn(&mut opsel("serve", model.as_ref(), args))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.args(["--port", "0"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        match line.trim_end().split_once("http://") {
            Some((_, address)) => Self { child, address: address.to_owned() },
            None => panic!("{:?}", child.wait_with_output()),
        }
    }

    pub fn connect(&self) -> std::io::Result<TcpStream> {
        let stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(PATIENCE)).map(|()| stream)
    }

    pub fn write(&self, bytes: &str) -> TcpStream {
        let mut stream = self.connect().unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// HTTP/1.0, whose answer ends with the connection.
    pub fn ask(&self, request: &str, headers: &str, body: &str) -> TcpStream {
        self.write(&format!("{request} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn begin(&self, path: &str, body: &Value) -> TcpStream {
        self.ask(&format!("POST {path}"), HEADERS, &body.to_string())
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        Answer::read(self.begin(path, body))
    }

    pub fn get(&self, path: &str) -> Answer {
        Answer::read(self.ask(&format!("GET {path}"), HEADERS, ""))
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").body;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, metric: &str, value: f64) {
        wait_until(&format!("{metric} is {value}"), || self.metric(metric) == value);
    }

    pub fn resident_kib(&self) -> u64 {
        let output = Command::new("ps").args(["-o", "rss=", "-p", &self.child.id().to_string()]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
    }

    pub fn terminate(&self) {
        let pid = rustix::process::Pid::from_child(&self.child);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    }

    /// The exit code, and all that it printed after its first line.
    pub fn exit(mut self) -> (Option<i32>, String) {
        wait_until("the server ends", || self.child.try_wait().unwrap().is_some());
        let mut log = String::new();
        self.child.stdout.take().unwrap().chain(self.child.stderr.take().unwrap()).read_to_string(&mut log).unwrap();
        (self.child.wait().unwrap().code(), log)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Answer {
    pub fn read(mut stream: impl Read) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no answer: {text:?}"));
        Self { status: head[9..12].parse().unwrap(), body: body.to_owned() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn choice(&self) -> Value {
        self.json()["choices"][0].take()
    }

    /// The events of a stream that ended well.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{self:?}"));
        events.split_terminator("\n\n").map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect()
    }

    /// Checks for an error in OpenAI's form, whose message holds `cause`.
    #[track_caller]
    pub fn assert_error(&self, status: u16, cause: &str) {
        let error = serde_json::from_str::<Value>(&self.body).unwrap_or_else(|_| panic!("{self:?}"))["error"].take();
        let names_cause = error["message"].as_str().is_some_and(|message| message.contains(cause));
        assert!(self.status == status && names_cause && error["type"].is_string(), "no {status} for {cause}: {self:?}");
    }
}

/// `base` with the fields of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    merged
}
