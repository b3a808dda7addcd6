//! The agent's HTTP server.

mod access;
mod page;
mod routes;

use std::sync::Arc;
use std::time::Duration;

pub use access::Settings;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
pub use routes::Routes;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::request;

const MAX_CONNECTIONS: u32 = 256;
const HEADER_PATIENCE: Duration = Duration::from_secs(5);
/// Beyond the longest profile, to symbolise it and for the client to read it.
const ANSWER_PATIENCE: Duration = Duration::from_secs(120);
/// For answers that are still on their way when the agent ends.
const LAST_CALL: Duration = Duration::from_secs(1);

/// Serves until `end` comes. `axum::serve` would bound neither the connections nor their time.
pub async fn serve<T>(listener: TcpListener, routes: Routes, end: impl Future<Output = T>) -> T {
    let (router, places) = (routes.router(), Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)));
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let place = places.clone().acquire_owned().await;
            let connection = (http1::Builder::new().keep_alive(false))
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_PATIENCE)
                .max_buf_size(32 << 10)
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
            tokio::spawn(async move {
                let _ = timeout(request::LONGEST + ANSWER_PATIENCE, connection).await;
                drop(place);
            });
        }
    };
    let outcome = tokio::select! {
        outcome = end => outcome,
        never = accept => never,
    };
    let _ = timeout(LAST_CALL, places.acquire_many(MAX_CONNECTIONS)).await;
    outcome
}
