//! What each path answers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;
use std::time::Duration;

use axum::Router;
use axum::extract::{self, Query, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;
use tokio::sync::{Semaphore, oneshot};

use super::access::Access;
use crate::agent::metrics::Metrics;
use crate::agent::periods::Command;
use crate::agent::request::{LONGEST, Narrowing, Request};
use crate::export::Format;

const MAX_REQUESTS: usize = 16;
/// As Go's own route has it.
const DEFAULT_LENGTH: Duration = Duration::from_secs(30);
const MAX_PARAMETERS: usize = 64;
const MAX_PATTERN: usize = 512;

type Refusal = (StatusCode, String);

pub struct Routes {
    access: Access,
    /// The labels that a profile can be narrowed by.
    keys: Vec<String>,
    commands: Sender<Command>,
    requests: Arc<Semaphore>,
    metrics: Arc<Metrics>,
    registry: Registry,
}

impl Routes {
    pub fn new(
        access: Access,
        keys: Vec<String>,
        commands: Sender<Command>,
        metrics: Arc<Metrics>,
        registry: Registry,
    ) -> Self {
        Self { access, keys, commands, requests: Arc::new(Semaphore::new(MAX_REQUESTS)), metrics, registry }
    }

    pub(super) fn router(self) -> Router {
        let routes = Arc::new(self);
        Router::new()
            .route("/debug/pprof/profile", get(profile))
            // `go tool pprof` asks here about addresses that have no name, and gives up unless it gets an answer.
            .route("/debug/pprof/symbol", post(async |_: Bytes| "num_symbols: 0\n"))
            // Guards the routes above it.
            .route_layer(from_fn_with_state(routes.clone(), guard))
            .route("/metrics", get(metrics))
            .route("/healthz", get(health))
            .route("/readyz", get(readiness))
            .fallback(async || (StatusCode::NOT_FOUND, "try /debug/pprof/profile?seconds=10 or /metrics\n"))
            .with_state(routes)
    }

    fn parse(&self, parameters: &[(String, String)]) -> Result<(Duration, Narrowing), String> {
        if parameters.len() > MAX_PARAMETERS || parameters.iter().any(|(_, value)| value.len() > MAX_PATTERN) {
            return Err(format!("give at most {MAX_PARAMETERS} parameters, of at most {MAX_PATTERN} bytes"));
        }
        let (mut length, mut narrowing) = (DEFAULT_LENGTH, Narrowing::default());
        for (key, value) in parameters {
            match key.as_str() {
                "seconds" => {
                    length = (value.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
                        .filter(|length| !length.is_zero() && *length <= LONGEST)
                        .ok_or_else(|| format!("seconds must be above 0 and at most {}", LONGEST.as_secs()))?;
                }
                "pid" => {
                    for pid in value.split(',') {
                        narrowing.pids.push(pid.parse().map_err(|_| format!("{pid:?} is not a pid"))?);
                    }
                }
                // Without Kubernetes, a container still has its id.
                _ if key == "container" || self.keys.contains(key) => narrowing.add(key, value),
                _ => return Err(format!("no label {key:?} here; use seconds, pid, {}", self.keys.join(", "))),
            }
        }
        Ok((length, narrowing))
    }
}

async fn guard(State(routes): State<Arc<Routes>>, request: extract::Request, next: Next) -> Response {
    let mut response = match routes.access.refusal(request.headers()) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    routes.metrics.requests.get_or_create(&[("code", response.status().as_u16())]).inc();
    if !response.status().is_success() {
        // With this, `go tool pprof` shows the text of an error.
        response.headers_mut().insert("x-go-pprof", 1.into());
    }
    response
}

async fn profile(
    State(routes): State<Arc<Routes>>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Result<Response, Refusal> {
    let (length, narrowing) = routes.parse(&parameters).map_err(|why| (StatusCode::BAD_REQUEST, why + "\n"))?;
    let permit = routes.requests.clone().try_acquire_owned().map_err(|_| {
        (StatusCode::TOO_MANY_REQUESTS, format!("{MAX_REQUESTS} profiles are being taken; try again later\n"))
    })?;
    let (reply, answer) = oneshot::channel();
    let _ = routes.commands.send(Command::Profile(Request { length, narrowing, reply, permit }));
    let (profile, permit) = answer.await.map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".into()))?;
    let encoded = tokio::task::spawn_blocking(move || {
        let (mut body, _permit) = (Vec::new(), permit);
        Format::Pprof.write(&profile, &mut body).map(|()| body)
    });
    let body = (encoded.await.unwrap_or_else(|error| Err(error.into())))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")))?;
    let headers = [(CONTENT_DISPOSITION, "attachment; filename=\"profile.pb.gz\""), (CACHE_CONTROL, "no-store")];
    Ok((headers, body).into_response())
}

async fn metrics(State(routes): State<Arc<Routes>>) -> Result<Response, StatusCode> {
    routes.metrics.measure();
    let mut text = String::new();
    prometheus_text::encode(&mut text, &routes.registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}

async fn health(State(routes): State<Arc<Routes>>) -> (StatusCode, &'static str) {
    if routes.metrics.is_healthy() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "stalled\n") }
}

async fn readiness(routes: State<Arc<Routes>>) -> (StatusCode, &'static str) {
    if routes.metrics.stopping.load(Ordering::Relaxed) {
        return (StatusCode::SERVICE_UNAVAILABLE, "stopping\n");
    }
    health(routes).await
}
