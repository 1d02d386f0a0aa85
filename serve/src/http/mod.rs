//! The routes.

mod backlog;
mod exchange;
mod guard;
mod listener;
mod socket;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};
use tokio::sync::oneshot;

pub(crate) use self::exchange::Exchange;
use self::exchange::{Endpoint, Gate};
pub(crate) use self::listener::Listener;
use crate::error::{ApiError, ApiResult};
use crate::worker::{Command, Snapshot};
use crate::{Shared, api};

type App = State<Arc<Shared>>;

fn router(shared: Arc<Shared>) -> Router {
    let gate = Gate::new(shared.clone());
    let work = |endpoint: Endpoint| {
        let gate = gate.clone();
        post(move |request: Request| gate.answer(request, endpoint))
    };
    let unknown =
        |status| move |uri: Uri| async move { ApiError::new(status, format_args!("{status}: {}", uri.path())) };
    Router::new()
        .route("/v1/completions", work(api::completions))
        .route("/v1/chat/completions", work(api::chat))
        .route("/tokenize", work(api::tokenize))
        .route("/detokenize", work(api::detokenize))
        .route("/tokenizer_info", get(|shared: App| async move { json(&api::tokenizer_info(&shared.model)) }))
        .route(
            "/v1/models",
            get(|shared: App| async move { json(&json!({"object": "list", "data": [card(&shared)]})) }),
        )
        .route("/v1/models/{*id}", get(|shared: App| async move { json(&card(&shared)) }))
        .route("/health", get(health))
        .route("/proof", get(proof))
        .route("/metrics", get(metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(shared.clone(), guarded))
        .with_state(shared)
}

async fn guarded(shared: App, request: Request, next: Next) -> Response {
    let response = match guard::check(&request, shared.options.api_key.as_deref()) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    shared.metrics.responses.with_label_values(&[response.status().as_str()]).inc();
    response
}

pub(crate) fn json(body: &Value) -> Response {
    json_text(body.to_string())
}

fn json_text(body: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

fn card(Shared { model, .. }: &Shared) -> Value {
    json!({
        "id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "opsel", "root": model.name,
        "max_model_len": model.positions,
    })
}

/// It does not wait for the engine, whose step may take minutes on a simulator. It needs no key, so it gives no cause.
async fn health(shared: App) -> ApiResult<Response> {
    if shared.failure.borrow().is_some() {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the device failed").with_code("device_failed"));
    }
    Ok(json(&json!({"status": "ok"})))
}

async fn proof(shared: App) -> ApiResult<Response> {
    let Snapshot { proof, stats, .. } = &*snapshot(&shared).await?;
    Ok(json(&json!({
        "holds": proof.holds, "problems": proof.problems, "missing": proof.missing, "ops": proof.ops, "stats": stats,
        "usage": proof.usage,
    })))
}

async fn metrics(shared: App) -> ApiResult<Response> {
    let text = shared.metrics.render(&*snapshot(&shared).await?).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

async fn snapshot(shared: &Shared) -> ApiResult<Arc<Snapshot>> {
    let (sender, receiver) = oneshot::channel();
    shared.commands.send(Command::Inspect(sender)).map_err(|_| shared.unavailable())?;
    receiver.await.map_err(|_| shared.unavailable())
}
