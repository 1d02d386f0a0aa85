//! A hub on a loopback port, whose answers a test can change.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

pub const COMMIT: &str = "c0ffee0000000000000000000000000000c0ffee";
pub const CONFIG: &str = "config.json";
pub const SHARD: &str = "model.safetensors";
pub const WEIGHTS: &str = "the weights, which the hub does not parse";
/// As `sha256sum` gives it.
pub const WEIGHTS_ETAG: &str = "bebbad7c143f8533582cfef67d19c92a6e249f641e337f59be086e31abb0637e";
/// A name, its path in a URL, its content, and its ETag. Those of small files are from `git hash-object`.
pub const FILES: [[&str; 4]; 5] = [
    [CONFIG, CONFIG, "{}", "9e26dfeeb6e641a33dae4961196235bdb965b21b"],
    [SHARD, SHARD, WEIGHTS, WEIGHTS_ETAG],
    ["consolidated.safetensors", "consolidated.safetensors", WEIGHTS, WEIGHTS_ETAG],
    ["tokenizer.json", "tokenizer.json", "the tokenizer", "d198d1fdaea2716b40e5d7c6b79faa0669902ed6"],
    ["Q4/a #1.gguf", "q4/a%20%231.gguf", WEIGHTS, WEIGHTS_ETAG],
];

pub struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    pub body: String,
    /// How many bytes at the end are not sent.
    withheld: usize,
    /// Whether the connection stays open afterwards, until the client hangs up.
    stalls: bool,
}

impl Answer {
    pub fn new(status: u16, body: &str) -> Self {
        Self { status, headers: Vec::new(), body: body.to_owned(), withheld: 0, stalls: false }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn without_last(self, withheld: usize) -> Self {
        Self { withheld, ..self }
    }

    pub fn stalling(self) -> Self {
        Self { stalls: true, ..self }
    }

    /// What a sound hub says to `request`.
    pub fn to(request: &str) -> Self {
        let path = request.split(' ').nth(1).unwrap();
        if ["main", COMMIT, "refs%2fpr%2f3"]
            .iter()
            .any(|name| path == format!("/api/models/owner/model/revision/{name}"))
        {
            let siblings = FILES.map(|[name, ..]| json!({"rfilename": name}));
            return Self::new(200, &json!({"sha": COMMIT, "siblings": siblings}).to_string());
        }
        let Some([_, _, content, etag]) = FILES.iter().find(|file| path.ends_with(&format!("{COMMIT}/{}", file[1])))
        else {
            let code = if path.starts_with("/api/") { "RevisionNotFound" } else { "EntryNotFound" };
            return Self::new(404, "").with("x-error-code", code);
        };
        let answer = match request.split_once("range: bytes=") {
            Some((_, range)) => Self::new(206, &content[range.split('-').next().unwrap().parse().unwrap()..]),
            None => Self::new(200, content),
        };
        answer.with("etag", format!("\"{etag}\"")).with("x-repo-commit", COMMIT)
    }

    fn send(&self, mut stream: &TcpStream, is_head: bool) {
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let Self { status, body, .. } = self;
        let head =
            format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
        let whole = head + if is_head { "" } else { body };
        // The client may have hung up.
        let _ = stream.write_all(&whole.as_bytes()[..whole.len().saturating_sub(self.withheld)]);
        if self.stalls {
            let _ = stream.peek(&mut [0]);
        }
    }
}

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` is given the head of each request, in lower case.
    pub fn new(mut answer: impl FnMut(&str) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let log = mock.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
                let request = lines.map(|line| line.to_lowercase() + "\n").collect::<String>();
                log.lock().unwrap().push(request.clone());
                answer(&request).send(&stream, request.starts_with("head"));
            }
        });
        mock
    }

    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}
