//! The three requests that a download takes: list a model, describe a file, get its bytes.
//!
//! `hf-hub` is not used: its blocking client trusts only a bundled list of certificates, which fails behind a proxy
//! with its own authority, and its other client brings an async runtime.

use std::fs::File;
use std::io;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    id: &'a str,
}

/// One revision of a model.
pub(super) struct Listing {
    pub commit: String,
    pub names: Vec<String>,
}

pub(super) struct RemoteFile {
    name: String,
    url: String,
    size: Option<u64>,
    /// Safe to use as a file name.
    pub etag: String,
}

pub(super) fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl<'a> Client<'a> {
    /// A request fails once the hub has sent nothing for `patience`.
    pub fn new(endpoint: &'a str, token: Option<&'a str>, id: &'a str, patience: Duration) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        #[cfg(target_vendor = "apple")]
        let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
        #[cfg(not(target_vendor = "apple"))]
        #[allow(deprecated, reason = "the provider with post-quantum key exchange takes minutes to compile")]
        let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("opsel/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(patience));
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/'), token, id }
    }

    pub fn id(&self) -> &str {
        self.id
    }

    pub fn list(&self, revision: &str) -> io::Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.id, revision.replace('/', "%2F"));
        let text = self.send(self.agent.get(url))?.body_mut().read_to_vec().map_err(io::Error::other)?;
        let Info { sha, siblings } = serde_json::from_slice(&text)
            .map_err(|error| io::Error::other(format!("the hub's answer is not understood: {error}")))?;
        if !is_hash(&sha) {
            return Err(io::Error::other(format!("the hub's commit {sha:?} is not a hash")));
        }
        Ok(Listing { commit: sha, names: siblings.into_iter().map(|sibling| sibling.rfilename).collect() })
    }

    /// The hub describes a large file in the redirect to its storage, so only redirects within the hub are followed.
    pub fn describe(&self, commit: &str, name: &str) -> io::Result<RemoteFile> {
        let mut url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint, self.id);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            let redirected = response.status().is_redirection();
            if let Some(path) = header("location").filter(|location| redirected && location.starts_with('/')) {
                url = format!("{}{path}", self.origin());
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
            let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
            if etag.is_empty() || !etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
                return Err(io::Error::other(format!("the hub gave no usable ETag: {etag:?}")));
            }
            let size = header("x-linked-size").or(header("content-length").filter(|_| !redirected));
            return Ok(RemoteFile { name: name.to_owned(), url, size: size.and_then(|size| size.parse().ok()), etag });
        }
        Err(io::Error::other("the hub redirects without end"))
    }

    /// Appends to `file` what it lacks of `remote`, with a progress bar on a terminal and a line in a log.
    pub fn download(&self, remote: &RemoteFile, file: &mut File) -> io::Result<()> {
        let mut have = file.metadata()?.len();
        let mut request = self.agent.get(&remote.url);
        if have > 0 && remote.size.is_some_and(|size| have < size) {
            request = request.header("Range", format!("bytes={have}-"));
        }
        let response = self.send(request)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0)?;
            have = 0;
        }

        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = remote.size.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style.map_err(io::Error::other)?).with_message(remote.name.clone());
        let bar = bar.with_position(have);
        if bar.is_hidden() {
            tracing::info!("downloading {} of {}", remote.name, self.id);
        }
        let copied = io::copy(&mut bar.wrap_read(response.into_body().into_reader()), file);
        have += copied.map_err(|error| io::Error::other(format!("{error}; the next try continues from there")))?;
        bar.finish_and_clear();
        match remote.size {
            Some(size) if size != have => Err(io::Error::other(format!("got {have} of {size} bytes; try again"))),
            _ => Ok(()),
        }
    }

    /// The endpoint without its path.
    fn origin(&self) -> &str {
        self.endpoint.match_indices('/').nth(2).map_or(self.endpoint, |(slash, _)| &self.endpoint[..slash])
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> io::Result<Response<Body>> {
        if let Some(token) = self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let endpoint = self.endpoint;
        let response =
            request.call().map_err(|error| io::Error::other(format!("{endpoint} cannot be reached: {error}")))?;
        let status = response.status();
        let advice = match status.as_u16() {
            ..=399 => return Ok(response),
            401 | 403 => ": it does not exist, or it is private or gated and needs an HF_TOKEN with access",
            404 => ": it does not exist",
            _ => "",
        };
        Err(io::Error::other(format!("{endpoint} answered {status}{advice}")))
    }
}
