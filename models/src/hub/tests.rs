use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use opsel_ops::ErrorKind;
use serde_json::json;
use tempfile::TempDir;

use super::mock::{Answer, COMMIT, CONFIG, FILES, Mock, SHARD, WEIGHTS, WEIGHTS_ETAG};
use super::*;

const PAGE: &str = "<html>Please log in</html>";

/// A hub, a client with the token "secret", and an empty cache.
struct Rig {
    hub: Hub,
    mock: Mock,
    cache: TempDir,
}

impl Rig {
    fn new(answer: impl FnMut(&str) -> Answer + Send + 'static) -> Self {
        let (mock, cache) = (Mock::new(answer), TempDir::new().unwrap());
        let variable = |name: &str| match name {
            "HF_ENDPOINT" => Some(mock.url.as_str().into()),
            "HF_HUB_CACHE" => Some(cache.path().into()),
            "HF_TOKEN" => Some("secret".into()),
            _ => None,
        };
        let settings = Settings { pause: Duration::from_millis(1), ..Settings::read(variable, None).unwrap() };
        Self { hub: Hub(settings), mock, cache }
    }

    /// The first time that each request is made, `spoil` may change the answer.
    fn spoiling_once(spoil: impl Fn(&str, Answer) -> Answer + Send + 'static) -> Self {
        let mut seen = HashSet::new();
        Self::new(move |request| match seen.insert(request.lines().next().unwrap().to_owned()) {
            true => spoil(request, Answer::to(request)),
            false => Answer::to(request),
        })
    }

    fn snapshot(&self, id: &str) -> Result<PathBuf> {
        self.hub.snapshot(&ModelId::parse(id).unwrap(), |snapshot| {
            snapshot.require(CONFIG)?;
            ["tokenizer.json", "chat_template.jinja"].into_iter().try_for_each(|name| snapshot.wish(name))?;
            snapshot.require(SHARD)
        })
    }

    /// Checks that the model is got whole, and gives the requests since the last call.
    #[track_caller]
    fn download(&self) -> Vec<String> {
        let folder = self.snapshot("owner/model").unwrap();
        assert_eq!(folder, self.path("snapshots").join(COMMIT));
        let contents = [CONFIG, "tokenizer.json", SHARD].map(|name| fs::read_to_string(folder.join(name)).unwrap());
        assert_eq!(contents, ["{}", "the tokenizer", WEIGHTS]);
        self.mock.take_requests()
    }

    #[track_caller]
    fn assert_fails(&self, id: &str, cause: &str) {
        let error = self.snapshot(id).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }

    fn path(&self, name: &str) -> PathBuf {
        self.cache.path().join("models--owner--model").join(name)
    }

    fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }
}

fn gets(request: &str, name: &str) -> bool {
    request.starts_with("get") && request.contains(name)
}

fn have_token(requests: &[String]) -> bool {
    requests.iter().all(|request| request.contains("authorization: bearer secret"))
}

#[test]
fn only_the_needed_files_are_downloaded_and_only_once() {
    let rig = Rig::new(Answer::to);
    let requests = rig.download();
    assert!(have_token(&requests) && !requests.concat().contains("consolidated"));
    assert!(rig.download().is_empty());
}

#[test]
fn a_busy_hub_and_a_dropped_connection_are_tried_again() {
    for status in [408, 429, 500, 502, 503, 504] {
        Rig::spoiling_once(move |_, _| Answer::new(status, PAGE)).download();
    }
    for withheld in [1, usize::MAX] {
        let requests = Rig::spoiling_once(move |_, answer| answer.without_last(withheld)).download();
        assert_eq!(requests.concat().contains(&format!("range: bytes={}-", WEIGHTS.len() - 1)), withheld == 1);
    }
}

#[test]
fn tries_end_unless_each_brings_more_bytes() {
    let rig = Rig::new(|_| Answer::new(503, PAGE));
    rig.assert_fails("owner/model", "503");
    assert_eq!(rig.mock.take_requests().len(), 6);

    let two_bytes_a_try = |request: &str| {
        let answer = Answer::to(request);
        let withheld = if gets(request, SHARD) { answer.body.len().saturating_sub(2) } else { 0 };
        answer.without_last(withheld)
    };
    assert!(Rig::new(two_bytes_a_try).download().len() > 20);
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept_unless_it_is_too_long() {
    let rig = Rig::spoiling_once(|request, answer| match gets(request, "/api/") {
        true => Answer::new(429, "").with("retry-after", 1),
        false => answer,
    });
    let start = Instant::now();
    rig.download();
    assert!(start.elapsed() >= Duration::from_secs(1));

    let waits =
        [("retry-after", "3600"), ("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT"), ("ratelimit", "\"api\";r=0;t=999")];
    for (name, value) in waits {
        let rig = Rig::new(move |_| Answer::new(429, "").with(name, value));
        rig.assert_fails("owner/model", "asks for a wait of");
        assert_eq!(rig.mock.take_requests().len(), 1);
    }
}

#[test]
fn a_stalled_download_continues_where_it_stopped() {
    let mut rig = Rig::spoiling_once(|request, answer| match gets(request, SHARD) {
        true => answer.without_last(1).stalling(),
        false => answer,
    });
    rig.hub.0.patience = Duration::from_secs(3);
    assert!(rig.download().concat().contains(&format!("range: bytes={}-", WEIGHTS.len() - 1)));
}

#[test]
fn what_an_interrupted_download_left_is_used_if_it_is_right() {
    let too_long = format!("{WEIGHTS}!");
    for (left, ranges) in
        [(&WEIGHTS[..9], &[true][..]), (WEIGHTS, &[]), ("garbage", &[true, false]), (too_long.as_str(), &[false])]
    {
        let rig = Rig::new(Answer::to);
        rig.write(&format!("blobs/{WEIGHTS_ETAG}.incomplete"), left);
        let requests = rig.download().into_iter().filter(|request| gets(request, SHARD));
        assert_eq!(Vec::from_iter(requests.map(|request| request.contains("range:"))), ranges, "{left}");
    }
}

#[test]
fn a_page_from_a_proxy_never_enters_the_cache() {
    for (method, name, page) in
        [("get", CONFIG, PAGE), ("get", CONFIG, "[]"), ("get", SHARD, PAGE), ("head", CONFIG, PAGE)]
    {
        let rig =
            Rig::spoiling_once(move |request, answer| match request.starts_with(method) && request.contains(name) {
                true => Answer::new(200, page).with("etag", "\"5f3a-1b\""),
                false => answer,
            });
        rig.assert_fails("owner/model", "ETag");
        rig.download();
    }
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_no_others() {
    let storage = Mock::new(|request| Answer::new(200, &Answer::to(request).body).with("etag", "\"its-own\""));
    let elsewhere = storage.url.clone();
    let rig = Rig::new(move |request| {
        let path = request.split(' ').nth(1).unwrap();
        let host = request.split_once("host: ").unwrap().1.lines().next().unwrap();
        let to = |location: String| Answer::new(307, "").with("location", location);
        match path {
            _ if path.starts_with("/owner/") => to(format!("http://{host}/renamed{path}")),
            _ if path.starts_with("/renamed/") => to(path.replace("/renamed/", "../../../../../cache/")),
            _ if path.ends_with(SHARD) => to(format!("{}{path}", elsewhere.trim_start_matches("http:")))
                .with("x-linked-etag", WEIGHTS_ETAG)
                .with("x-linked-size", WEIGHTS.len()),
            _ => Answer::to(request),
        }
    });
    assert!(have_token(&rig.download()));
    let [request] = &storage.take_requests()[..] else { panic!("the storage is asked once") };
    assert!(gets(request, SHARD) && !request.contains("authorization"), "{request}");

    Rig::new(|_| Answer::new(302, "").with("location", "again")).assert_fails("owner/model", "without end");
}

#[test]
fn a_refusal_names_its_cause() {
    let stale = || Answer::new(401, "").with("x-error-message", "Invalid credentials in Authorization header");
    Rig::new(move |_| stale()).assert_fails("owner/model", "the token in HF_TOKEN is invalid or has expired");
    Rig::new(|_| Answer::new(403, "").with("x-error-code", "GatedRepo")).assert_fails("owner/model", "is gated");
    Rig::new(Answer::to).assert_fails("owner/model@v9", "no such revision");

    let mut rig = Rig::new(|_| Answer::new(401, ""));
    rig.hub.0.token = None;
    rig.assert_fails("owner/model", "needs an HF_TOKEN");
    assert_eq!(rig.mock.take_requests().len(), 1);
}

#[test]
fn a_public_model_downloads_without_a_token_that_has_expired() {
    let has_token = |request: &str| request.contains("authorization");
    let rig = Rig::new(move |request| if has_token(request) { Answer::new(401, "") } else { Answer::to(request) });
    assert_eq!(rig.download().iter().filter(|request| has_token(request)).count(), 1);

    let gated = Rig::new(move |request| match request.starts_with("get /api") && !has_token(request) {
        true => Answer::to(request),
        false => Answer::new(401, "").with("x-error-code", "GatedRepo"),
    });
    gated.assert_fails("owner/model", "it is gated and the token in HF_TOKEN is invalid or has expired");
}

#[test]
fn a_cache_that_may_be_whole_stands_in_at_once_for_a_hub_that_fails() {
    let mut rig = Rig::new(Answer::to);
    rig.download();
    fs::remove_dir_all(rig.path(".no_exist")).unwrap();
    rig.mock = Mock::new(|_| Answer::new(503, ""));
    rig.hub.0.endpoint = rig.mock.url.clone();
    assert_eq!(rig.download().len(), 1);
}

#[test]
fn a_cache_that_snapshot_download_filled_costs_no_request_unless_it_was_filtered() {
    let filled = |names: &[&str], marker: &str, content: &str| {
        let rig = Rig::new(Answer::to);
        for [name, _, content, _] in FILES.iter().filter(|file| names.contains(&file[0])) {
            rig.write(&format!("snapshots/{COMMIT}/{name}"), content);
        }
        rig.write("refs/main", COMMIT);
        rig.write(marker, content);
        rig.download()
    };
    let files: serde_json::Map<_, _> = FILES.iter().map(|file| (file[0].to_owned(), json!({"size": 1}))).collect();
    let (tree, listing) = (format!("trees/{COMMIT}.json"), json!({"format_version": 1, "files": files}).to_string());
    let whole = [CONFIG, SHARD, "tokenizer.json"];
    assert!(filled(&whole, &tree, &listing).is_empty());
    assert!(filled(&whole, &format!("snapshots/{COMMIT}/.gitattributes"), "").is_empty());
    assert!(filled(&[CONFIG, SHARD], &tree, &listing).iter().any(|request| gets(request, "tokenizer.json")));
}

#[test]
fn a_revision_gets_its_own_ref_and_a_commit_needs_none() {
    let rig = Rig::new(Answer::to);
    let folder = rig.snapshot(&format!("owner/model@{COMMIT}")).unwrap();
    assert!(!rig.path("refs").exists());
    assert_eq!(rig.snapshot("owner/model@refs/pr/3").unwrap(), folder);
    assert_eq!(fs::read_to_string(rig.path("refs/refs/pr/3")).unwrap(), COMMIT);
    assert!(!rig.path("refs/main").exists());

    rig.mock.take_requests();
    for revision in [COMMIT, "refs/pr/3"] {
        assert_eq!(rig.snapshot(&format!("owner/model@{revision}")).unwrap(), folder);
    }
    assert!(rig.mock.take_requests().is_empty());
}

#[test]
fn one_file_may_be_asked_for_by_any_name() {
    let rig = Rig::new(Answer::to);
    let id = ModelId::parse("owner/model:Q4/a #1.gguf").unwrap();
    let file = id.file.unwrap();
    let read = || fs::read_to_string(rig.hub.snapshot(&id, |snapshot| snapshot.require(file)).unwrap().join(file));
    assert_eq!(read().unwrap(), WEIGHTS);
    assert_eq!(rig.mock.take_requests().len(), 3);
    assert_eq!(read().unwrap(), WEIGHTS);
    assert!(rig.mock.take_requests().is_empty());

    let absent = rig.hub.snapshot(&id, |snapshot| snapshot.require("b.gguf")).unwrap_err().to_string();
    assert!(absent.contains("b.gguf") && absent.contains("no such file"), "{absent}");
}

#[test]
fn offline_mode_makes_no_request() {
    let mut rig = Rig::new(Answer::to);
    rig.hub.0.offline = true;
    rig.assert_fails("owner/model", "HF_HUB_OFFLINE");
    assert!(rig.mock.take_requests().is_empty());
}

#[test]
fn only_a_wrong_id_is_bad_input_and_a_failure_keeps_its_cause() {
    let failure = |rig: Rig, id| rig.snapshot(id).unwrap_err();
    assert_eq!(failure(Rig::new(Answer::to), "owner/model@v9").kind(), ErrorKind::Input);
    assert_eq!(failure(Rig::new(|_| Answer::new(503, "")), "owner/model").kind(), ErrorKind::System);

    let rig = Rig::new(Answer::to);
    rig.write("blobs", "a file where the folder belongs");
    let error = failure(rig, "owner/model");
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(std::error::Error::source(&error).is_some_and(|cause| cause.is::<std::io::Error>()));
}
