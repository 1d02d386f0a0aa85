//! Requests to the hub: where its token may go, what a refusal means, and when to try again.
//!
//! `hf-hub` is not used: its version 1.0 brings 276 crates.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::thread;
use std::time::Duration;

use iri_string::types::{UriReferenceStr, UriStr};
use opsel_ops::Error;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 20;
/// How many units of time pass before each new try.
const PAUSES: [u32; 5] = [1, 2, 4, 8, 8];

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{origin} answered {status}{advice}")]
    Refused { origin: String, status: StatusCode, advice: String, wait: Option<Duration> },
    #[error("{origin} cannot be reached: {source}")]
    Network { origin: String, source: ureq::Error },
    #[error("{0}")]
    Garbled(String),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl Failure {
    pub fn network(url: &str, source: impl Into<ureq::Error>) -> Self {
        Self::Network { origin: origin(url), source: source.into() }
    }

    /// The error that reads "CONTEXT FAILURE". A refusal that no wait would cure is of the id or the token.
    pub fn within(self, context: String) -> Error {
        let message = format!("{context} {self}");
        match self {
            Self::Refused { .. } if !self.may_pass() => Error::input(message).with_source(self),
            Self::Disk(error) => Error::system(message, error),
            _ => Error::system(message, self),
        }
    }

    /// A server that is busy or hangs up may do better. One that is absent or silent would only cost more time.
    pub fn may_pass(&self) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        match self {
            Self::Refused { status, .. } => matches!(status.as_u16(), 408 | 429 | 500..),
            Self::Network { source: ureq::Error::Io(error), .. } => {
                matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
            }
            _ => false,
        }
    }
}

pub(super) struct Http<'a> {
    agent: Agent,
    settings: &'a Settings,
    /// Once the hub has rejected the token, requests go without it.
    is_rejected: Cell<bool>,
}

impl<'a> Http<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        #[cfg(target_vendor = "apple")]
        let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
        #[cfg(not(target_vendor = "apple"))]
        #[allow(deprecated, reason = "the provider with post-quantum key exchange takes minutes to compile")]
        let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("opsel/", env!("CARGO_PKG_VERSION")))
            // The library would send the token on to another port of the same host.
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.patience));
        Self { agent: config.build().into(), settings, is_rejected: Cell::new(false) }
    }

    /// Asks for the bytes from `start` on, and gives the last answer with the URL that it came from.
    ///
    /// A redirect that describes its file ends a `HEAD`: the storage behind it knows only an ETag of its own.
    pub fn send(&self, method: Method, url: &str, start: u64) -> Result<(Response<Body>, String), Failure> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_once(&method, &url, start)?;
            let Some(location) = header(&response, "location").filter(|_| response.status().is_redirection()) else {
                return Ok((response, url));
            };
            let unusable = |_| Failure::Garbled(format!("{} redirects to something that is no URL", origin(&url)));
            let base = UriStr::new(&url).map_err(unusable)?.to_absolute();
            let target = UriReferenceStr::new(location).map_err(unusable)?.resolve_against(base).to_string();
            let has = |name| header(&response, name).is_some();
            let describes = has("x-linked-etag") || (has("x-repo-commit") && has("etag") && !self.is_hub(&target));
            if method == Method::HEAD && describes {
                return Ok((response, url));
            }
            url = target;
        }
        Err(Failure::Garbled("the hub redirects without end".to_owned()))
    }

    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut failures = 0;
        loop {
            match attempt() {
                Err(failure) if failure.may_pass() => self.pause(failure, &mut failures)?,
                result => return result,
            }
        }
    }

    /// Waits until the next try is due, or gives `failure` back if there is to be none.
    pub fn pause(&self, failure: Failure, failures: &mut usize) -> Result<(), Failure> {
        let asked = if let Failure::Refused { wait, .. } = failure { wait } else { None };
        let pause = PAUSES.get(*failures).map(|&units| (self.settings.pause * units).max(asked.unwrap_or_default()));
        let Some(pause) = pause.filter(|&pause| pause <= self.settings.patience) else { return Err(failure) };
        tracing::warn!("{failure}; trying again in {} s", pause.as_secs());
        thread::sleep(pause);
        *failures += 1;
        Ok(())
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url) == origin(&self.settings.endpoint)
    }

    fn send_once(&self, method: &Method, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header("Accept-Encoding", "identity");
        let token = self.settings.token.as_ref().filter(|_| self.is_hub(url) && !self.is_rejected.get());
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {}", token.secret));
        }
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = request.body(()).map_err(Into::into).and_then(|request| self.agent.run(request));
        let response = response.map_err(|error| Failure::network(url, error))?;
        let (status, wait) = (response.status(), wait(&response));
        if status.as_u16() < 400 {
            return Ok(response);
        }
        // A good token without access gets 403 or 404. The hub answers a bad one so even for a public model.
        if let Some(token) = token.filter(|_| status == StatusCode::UNAUTHORIZED) {
            tracing::warn!("the token in {} is invalid or has expired; trying without it", token.source);
            self.is_rejected.set(true);
            return self.send_once(method, url, start);
        }
        let advice = match wait {
            Some(wait) => Some(format!("it asks for a wait of {} s", wait.as_secs())),
            None => self.advice(&response).filter(|_| self.is_hub(url)),
        };
        let advice = advice.map(|advice| format!(": {advice}")).unwrap_or_default();
        Err(Failure::Refused { origin: origin(url), status, advice, wait })
    }

    fn advice(&self, response: &Response<Body>) -> Option<String> {
        let token = self.settings.token.as_ref().map(|token| &token.source);
        let access = match token {
            Some(source) if self.is_rejected.get() => format!("the token in {source} is invalid or has expired"),
            Some(source) => format!("the token in {source} has no access"),
            None => "needs an HF_TOKEN with access".to_owned(),
        };
        Some(match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("RevisionNotFound")) => "it has no such revision".to_owned(),
            (_, Some("EntryNotFound")) => "it has no such file".to_owned(),
            (_, Some("GatedRepo")) => format!("it is gated and {access}"),
            (401 | 403 | 404, _) => format!("it does not exist, or it is private or gated and {access}"),
            _ => header(response, "x-error-message")?.to_owned(),
        })
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, the host and the port. The rest of a URL can hold a password or a signature.
fn origin(url: &str) -> String {
    let Ok(uri) = url.parse::<Uri>() else { return url.to_owned() };
    let port = match (uri.scheme_str(), uri.port_u16()) {
        (_, None) | (Some("http"), Some(80)) | (Some("https"), Some(443)) => String::new(),
        (_, Some(port)) => format!(":{port}"),
    };
    format!("{}://{}{port}", uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default()).to_lowercase()
}

/// What `Retry-After` asks for, or the hub's own `RateLimit: "api";r=0;t=55` when no request remains.
fn wait(response: &Response<Body>) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date| (chrono::DateTime::parse_from_rfc2822(date).ok()?.to_utc() - chrono::Utc::now()).to_std().ok();
    let reset =
        header(response, "ratelimit").and_then(|limit| seconds(limit.replace(' ', "").split_once(";r=0;t=")?.1));
    reset.or_else(|| header(response, "retry-after").and_then(|after| seconds(after).or_else(|| until(after))))
}
