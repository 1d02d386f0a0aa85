//! The three requests that a download takes: list a model, describe a file, get its bytes.

use std::fs::File;
use std::io::{Read, Write};

use indicatif::{ProgressBar, ProgressStyle};
use iri_string::percent_encode::PercentEncodedForUri;
use serde::Deserialize;
use ureq::http::{Method, StatusCode};

use super::http::{Failure, Http, header};
use super::settings::Settings;

pub(super) struct Client<'a> {
    http: Http<'a>,
    endpoint: &'a str,
    pub id: &'a str,
}

/// One revision of a model.
pub(super) struct Listing {
    pub commit: String,
    pub names: Vec<String>,
}

pub(super) struct RemoteFile {
    name: String,
    url: String,
    pub size: Option<u64>,
    /// Safe to use as a file name.
    pub etag: String,
}

/// The lengths of hashes, in hex. A commit and a file that Git holds have the first, and a large file the second.
pub(super) const SHA1: usize = 40;
pub(super) const SHA256: usize = 64;

pub(super) fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, id: &'a str) -> Self {
        Self { http: Http::new(settings), endpoint: &settings.endpoint, id }
    }

    /// Without `retry` the first failure is the last.
    pub fn list(&self, revision: &str, retry: bool) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let revision = PercentEncodedForUri::unreserve(revision);
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.id);
        let get = || {
            let (mut response, url) = self.http.send(Method::GET, &url, 0)?;
            response.body_mut().read_to_vec().map_err(|error| Failure::network(&url, error))
        };
        let Info { sha, siblings } = serde_json::from_slice(&if retry { self.http.retrying(get) } else { get() }?)
            .map_err(|error| Failure::Garbled(format!("the hub's answer is not understood: {error}")))?;
        if !is_hash(&sha) {
            return Err(Failure::Garbled(format!("the hub's commit {sha:?} is not a hash")));
        }
        Ok(Listing { commit: sha, names: siblings.into_iter().map(|sibling| sibling.rfilename).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, Failure> {
        let path: Vec<_> = name.split('/').map(|part| PercentEncodedForUri::unreserve(part).to_string()).collect();
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id, path.join("/"));
        let (response, url) = self.http.retrying(|| self.http.send(Method::HEAD, &url, 0))?;
        let header = |name| header(&response, name);

        let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
        let is_name = !etag.is_empty() && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        // A proxy's own page has an ETag too. One that no bytes can be checked against must come from a hub.
        let is_checked = is_hash(&etag) && matches!(etag.len(), SHA1 | SHA256);
        if !(is_checked || is_name && header("x-repo-commit").is_some()) {
            return Err(Failure::Garbled(format!(
                "the answer has no ETag of a hub ({etag:?}); is a proxy in the way?"
            )));
        }
        let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        Ok(RemoteFile { name: name.to_owned(), url, size: size.and_then(|size| size.parse().ok()), etag })
    }

    /// Appends to `file` what it lacks of `remote`, with a progress bar on a terminal and a line in a log.
    pub fn download(&self, remote: &RemoteFile, file: &mut File) -> Result<(), Failure> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = remote.size.map_or_else(ProgressBar::no_length, ProgressBar::new).with_message(remote.name.clone());
        let bar = style.into_iter().fold(bar, ProgressBar::with_style);
        if bar.is_hidden() {
            tracing::info!("downloading {} of {}", remote.name, self.id);
        }
        let (mut most, mut failures) = (file.metadata()?.len(), 0);
        while let Err(failure) = self.append(remote, file, &bar) {
            let have = file.metadata()?.len();
            if have > most && matches!(failure, Failure::Network { .. }) {
                (most, failures) = (have, 0);
            } else if !failure.may_pass() {
                return Err(failure);
            }
            bar.suspend(|| self.http.pause(failure, &mut failures))?;
        }
        bar.finish_and_clear();
        Ok(())
    }

    fn append(&self, remote: &RemoteFile, file: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let have = file.metadata()?.len();
        if remote.size.is_some_and(|size| have >= size) {
            return Ok(());
        }
        let mut start = if remote.size.is_some() { have } else { 0 };
        let (response, url) = self.http.send(Method::GET, &remote.url, start)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            start = 0;
        }
        file.set_len(start)?;
        bar.set_position(start);

        // One byte too many shows that this is another file.
        let limit = remote.size.map_or(u64::MAX, |size| (size - start).saturating_add(1));
        let mut body = bar.wrap_read(response.into_body().into_reader().take(limit));
        let mut buffer = vec![0; 1 << 18];
        loop {
            match body.read(&mut buffer).map_err(|error| Failure::network(&url, error))? {
                0 => return Ok(()),
                count => file.write_all(&buffer[..count])?,
            }
        }
    }
}
