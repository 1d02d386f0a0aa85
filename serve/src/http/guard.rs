//! Who may ask.
//!
//! With an API key, the key decides. Without one the server is on loopback, where the danger is a page in the user's
//! browser: it can post a form to any address, and can make its own name resolve to 127.0.0.1.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderName, Method, StatusCode, header};
use sha2::{Digest, Sha256};

use crate::error::{ApiError, ApiResult};

pub(super) fn check(request: &Request, api_key: Option<&str>) -> ApiResult<()> {
    let text = |name: HeaderName| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    match api_key {
        Some(key) if request.uri().path() != "/health" && !is_bearer_of(key, text(header::AUTHORIZATION)) => {
            let message = "send the server's key in the header `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"));
        }
        None if !is_loopback(text(header::HOST)) => {
            let message = "the header `Host` must be localhost or a loopback address, unless OPSEL_API_KEY is set";
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        None if request.headers().contains_key(header::ORIGIN) => {
            let message = "a request with the header `Origin` is refused, unless OPSEL_API_KEY is set";
            return Err(ApiError::new(StatusCode::FORBIDDEN, message));
        }
        _ => {}
    }
    let media_type = text(header::CONTENT_TYPE).split(';').next().unwrap_or_default().trim();
    if request.method() == Method::POST && !media_type.eq_ignore_ascii_case("application/json") {
        return Err(ApiError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "the header `Content-Type` must be application/json",
        ));
    }
    Ok(())
}

/// Hashes are compared, so that the time taken tells nothing of the key.
fn is_bearer_of(key: &str, authorization: &str) -> bool {
    let (scheme, token) = authorization.split_once(' ').unwrap_or_default();
    scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(token.trim()) == Sha256::digest(key)
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}
