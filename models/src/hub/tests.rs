use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;

const ID: &str = "owner/model";
const CONFIG: &str = "config.json";
const COMMIT: &str = "c0ffee";
const SHARD: &str = "model-00001-of-00001.safetensors";
const WEIGHTS: &str = "the weights, which the hub does not parse";
const FILES: [(&str, &str); 4] = [
    (CONFIG, "{}"),
    (SHARD, WEIGHTS),
    ("consolidated.safetensors", "a second copy"),
    ("tokenizer.json", "the tokenizer"),
];

/// A hub on a loopback port that serves `FILES` to the token "secret", and an empty cache.
struct Rig {
    hub: Hub,
    requests: Arc<Mutex<Vec<String>>>,
    _cache: TempDir,
}

impl Rig {
    fn new() -> Self {
        Self::with_stalls(0)
    }

    /// The first `stalls` downloads of the weights fall silent before their last byte.
    fn with_stalls(mut stalls: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &log, &mut stalls)));
        let cache = TempDir::new().unwrap();
        let token = Some("secret".to_owned());
        let hub = Hub { cache: cache.path().to_owned(), endpoint, token, offline: false, patience: PATIENCE };
        Self { hub, requests, _cache: cache }
    }

    fn snapshot(&self) -> Result<PathBuf> {
        self.hub.snapshot(&ModelId::parse(ID).unwrap(), |snapshot| {
            snapshot.require(CONFIG)?;
            ["tokenizer.json", "chat_template.jinja"].into_iter().try_for_each(|name| snapshot.wish(name))?;
            snapshot.require(SHARD)
        })
    }

    fn take_requests(&self) -> String {
        std::mem::take(&mut *self.requests.lock().unwrap()).concat()
    }

    fn leave_partial_download(&self, content: &str) {
        let blobs = self.hub.cache.join("models--owner--model/blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(format!("{:x}.incomplete", Sha256::digest(WEIGHTS))), content).unwrap();
    }
}

fn serve(mut stream: TcpStream, log: &Mutex<Vec<String>>, stalls: &mut usize) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let request = lines.take_while(|line| !line.is_empty()).map(|line| line + "\n").collect::<String>().to_lowercase();
    log.lock().unwrap().push(request.clone());
    let path = request.split(' ').nth(1).unwrap();
    let file = FILES.iter().find(|(name, _)| path == format!("/{ID}/resolve/{COMMIT}/{name}"));
    let start = request.split_once("range: bytes=").map(|(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
    let (status, body) = match (file, start) {
        _ if !request.contains("authorization: bearer secret") => (401, String::new()),
        (Some((_, content)), Some(start)) => (206, content[start..].to_owned()),
        (Some((_, content)), None) => (200, (*content).to_owned()),
        (None, _) if path == format!("/api/models/{ID}/revision/main") => {
            (200, json!({"sha": COMMIT, "siblings": FILES.map(|(name, _)| json!({"rfilename": name}))}).to_string())
        }
        (None, _) => (404, String::new()),
    };
    let (etag, length) = (Sha256::digest(&body), body.len());
    let body = if request.starts_with("head") { "" } else { &body };
    let headers = format!("etag: \"{etag:x}\"\r\ncontent-length: {length}\r\nconnection: close");
    let response = format!("HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{body}");
    if body == WEIGHTS && *stalls > 0 {
        *stalls -= 1;
        stream.write_all(&response.as_bytes()[..response.len() - 1]).unwrap();
        // Until the client hangs up.
        let _ = stream.peek(&mut [0]);
    } else {
        stream.write_all(response.as_bytes()).unwrap();
    }
}

#[test]
fn only_the_needed_files_are_downloaded_and_only_once() {
    let rig = Rig::new();
    let folder = rig.snapshot().unwrap();
    assert!(folder.ends_with("models--owner--model/snapshots/c0ffee"));
    assert_eq!(fs::read_to_string(folder.join(SHARD)).unwrap(), WEIGHTS);
    assert_eq!(fs::read_to_string(folder.join("tokenizer.json")).unwrap(), "the tokenizer");
    assert!(!rig.take_requests().contains("consolidated"));

    assert_eq!(rig.snapshot().unwrap(), folder);
    assert_eq!(rig.take_requests(), "");
}

#[test]
fn a_refused_config_stops_the_download_of_the_weights() {
    let rig = Rig::new();
    assert!(rig.hub.snapshot(&ModelId::parse(ID).unwrap(), |_| Err(Error::input("refused"))).is_err());
    assert!(!rig.take_requests().contains(SHARD));
}

#[test]
fn an_interrupted_download_continues() {
    let rig = Rig::new();
    rig.leave_partial_download(&WEIGHTS[..9]);
    assert_eq!(fs::read_to_string(rig.snapshot().unwrap().join(SHARD)).unwrap(), WEIGHTS);
    assert!(rig.take_requests().contains("range: bytes=9-"));
}

#[test]
fn a_stalled_download_fails_and_keeps_what_came() {
    let mut rig = Rig::with_stalls(1);
    rig.hub.patience = Duration::from_secs(3);
    let error = rig.snapshot().unwrap_err().to_string();
    assert!(error.contains(SHARD) && error.contains("timeout"), "{error}");
    assert_eq!(fs::read_to_string(rig.snapshot().unwrap().join(SHARD)).unwrap(), WEIGHTS);
    assert!(rig.take_requests().contains(&format!("range: bytes={}-", WEIGHTS.len() - 1)));
}

#[test]
fn a_corrupt_download_is_refused_and_the_next_try_starts_afresh() {
    let rig = Rig::new();
    rig.leave_partial_download("garbage");
    assert!(rig.snapshot().unwrap_err().to_string().contains("SHA-256"));
    assert_eq!(fs::read_to_string(rig.snapshot().unwrap().join(SHARD)).unwrap(), WEIGHTS);
}

#[test]
fn offline_mode_makes_no_request() {
    let mut rig = Rig::new();
    rig.hub.offline = true;
    assert!(rig.snapshot().unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(rig.take_requests(), "");
}

#[test]
fn a_refusal_names_the_token_unless_the_cache_can_stand_in() {
    let mut rig = Rig::new();
    let token = rig.hub.token.take();
    assert!(rig.snapshot().unwrap_err().to_string().contains("HF_TOKEN"));

    rig.hub.token = token;
    let folder = rig.snapshot().unwrap();
    fs::remove_dir_all(rig.hub.cache.join("models--owner--model/.no_exist")).unwrap();
    rig.hub.token = None;
    assert_eq!(rig.snapshot().unwrap(), folder);
}
