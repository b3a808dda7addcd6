//! Lists this node's pods, watches them from there, and begins again whenever that breaks.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::Deserialize;
use ureq::tls::RootCerts;

use super::Pods;
use super::pod::{Metadata, Object};
use crate::agent::metrics::register;
use crate::agent::outlet::{certificates, secret};
use crate::text::printable;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Each watch ends after this long, up to twice that, which also finds out a connection that died in silence.
const WATCH_SECONDS: u64 = 150;
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// etcd stores no object above 1.5 MiB unless told to.
const MAX_EVENT: u64 = 16 << 20;
const MAX_LIST: u64 = 256 << 20;
const GONE: u16 = 410;
/// What a server answers when it is asked for a version that it has not reached.
const TIMEOUT: u16 = 504;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Kubernetes")]
pub struct Settings {
    /// Label samples with their pods, asking the API server as this pod's service account
    #[arg(long)]
    kubernetes: bool,
    /// Ask this API server instead
    #[arg(long, value_name = "URL")]
    kube_server: Option<String>,
    /// A bearer token for the API server, read anew for each request
    #[arg(long, value_name = "FILE")]
    kube_token_file: Option<PathBuf>,
    /// The API server's certificate authority, as PEM
    #[arg(long, value_name = "FILE")]
    kube_ca_file: Option<PathBuf>,
    /// Copy this label of a pod to its samples, as pod_label_KEY; may repeat
    #[arg(long, value_name = "KEY")]
    pub pod_label: Vec<String>,
}

impl Settings {
    pub fn is_on(&self) -> bool {
        self.kubernetes || self.kube_server.is_some()
    }
}

/// Starts following `node`'s pods, if the settings ask for that. Only what is wrong with them is an error.
pub fn follow(settings: &Settings, node: &str, registry: &mut Registry) -> Result<Option<Arc<Pods>>> {
    let Settings { kube_server, kube_token_file, kube_ca_file, pod_label, .. } = settings;
    if !settings.is_on() {
        let is_unused = kube_token_file.is_none() && kube_ca_file.is_none() && pod_label.is_empty();
        ensure!(is_unused, "--pod-label, --kube-token-file and --kube-ca-file need --kubernetes or --kube-server");
        return Ok(None);
    }
    let server = kube_server.clone().or_else(in_cluster_server).context(
        "--kubernetes works inside a pod, and KUBERNETES_SERVICE_HOST is not set; elsewhere pass --kube-server",
    )?;
    let is_http = |url: ureq::http::Uri| matches!(url.scheme_str(), Some("http" | "https"));
    ensure!(server.parse().is_ok_and(is_http), "--kube-server {server} is not a URL such as https://10.0.0.1:6443");
    // The pod's own token goes only to the pod's own cluster.
    let of_account = |name| kube_server.is_none().then(|| Path::new(ACCOUNT).join(name));
    let watcher = Watcher {
        token_file: kube_token_file.clone().or_else(|| of_account("token")),
        ca_file: kube_ca_file.clone().or_else(|| of_account("ca.crt")),
        ..Watcher::new(&server, node, Pods { chosen: pod_label.clone(), by_uid: Mutex::default() }, registry)
    };
    let pods = watcher.pods.clone();
    watcher.client()?;
    watcher.token()?;
    std::thread::Builder::new().name("pods".into()).spawn(move || watcher.run())?;
    Ok(Some(pods))
}

fn in_cluster_server() -> Option<String> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").unwrap_or_else(|_| "443".into());
    Some(if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") })
}

#[derive(Deserialize)]
struct List {
    metadata: Metadata,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Change {
    Added(Object),
    Modified(Object),
    Deleted(Object),
    Bookmark(Object),
    Error(Refusal),
}

#[derive(Debug, Default, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("the API server answered {code}: {message}")]
struct Refusal {
    code: u16,
    message: String,
    #[serde(skip)]
    retry_after: Option<Duration>,
}

/// What one attempt leaves to the next.
pub(super) struct Progress {
    /// A list must be no older than this, the latest that was seen. Without one, it must be the newest.
    version: Option<String>,
    pause: Duration,
    complaint: String,
}

impl Default for Progress {
    fn default() -> Self {
        // Version 0 is served from the API server's cache, where the newest may take reading all pods from etcd.
        Self { version: Some("0".into()), pause: FIRST_PAUSE, complaint: String::new() }
    }
}

pub(super) struct Watcher {
    url: String,
    selector: String,
    token_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    pub pods: Arc<Pods>,
    up: Gauge,
    pub errors: Counter,
    known: Gauge,
}

impl Watcher {
    pub fn new(server: &str, node: &str, pods: Pods, registry: &mut Registry) -> Self {
        Self {
            url: format!("{}/api/v1/pods", server.trim_end_matches('/')),
            // The kubelet names its node for the host, in lower case.
            selector: format!("spec.nodeName={}", node.to_lowercase()),
            token_file: None,
            ca_file: None,
            pods: Arc::new(pods),
            up: register(registry, "kubernetes_watch_up", "Whether the watch on this node's pods is open"),
            errors: register(registry, "kubernetes_errors", "Lists and watches of pods that failed"),
            known: register(registry, "kubernetes_pods", "Pods that are known, lately deleted ones included"),
        }
    }

    fn run(&self) {
        let mut progress = Progress::default();
        loop {
            std::thread::sleep(self.attempt(&mut progress));
        }
    }

    /// Lists and watches until that fails. Returns how long to wait before the next attempt.
    pub fn attempt(&self, progress: &mut Progress) -> Duration {
        let began = Instant::now();
        let Err(error) = self.list_and_watch(&mut progress.version);
        self.up.set(0);
        if began.elapsed() > 2 * PATIENCE {
            (progress.pause, progress.complaint) = (FIRST_PAUSE, String::new());
        }
        let refusal = error.downcast_ref::<Refusal>();
        // That history has been compacted away is routine, and a fresh list is the cure.
        if refusal.is_none_or(|refusal| refusal.code != GONE) {
            self.errors.inc();
            let complaint = format!("{error:#}");
            if complaint != progress.complaint {
                log::warn!("the labels of new pods are unknown until {} answers: {}", self.url, printable(&complaint));
            }
            progress.complaint = complaint;
        }
        // A fleet that lost its server at one moment must not return at one moment.
        let pause = progress.pause.mul_f64(0.5 + fastrand::f64());
        progress.pause = LONGEST_PAUSE.min(progress.pause * 2);
        pause + refusal.and_then(|refusal| refusal.retry_after).unwrap_or_default()
    }

    fn list_and_watch(&self, version: &mut Option<String>) -> Result<std::convert::Infallible> {
        let client = self.client()?;
        let query: Vec<_> = version.iter().map(|version| ("resourceVersion", version.as_str())).collect();
        let body = self.get(&client, &query, PATIENCE).inspect_err(|error| {
            // As when etcd has been restored from a backup.
            if let Some(Refusal { code: GONE | TIMEOUT, .. }) = error.downcast_ref() {
                version.take_if(|version| version != "0");
            }
        })?;
        let list: List = serde_json::from_reader(BufReader::new(body.take(MAX_LIST))).context("reading the pods")?;
        self.pods.replace(&list.items.unwrap_or_default());
        let version = version.insert(list.metadata.resource_version);
        loop {
            let (began, before) = (Instant::now(), version.clone());
            self.watch(&client, version)?;
            ensure!(*version != before || began.elapsed() > Duration::from_secs(1), "the watch ended at once");
        }
    }

    /// Follows one watch to its end, and keeps `version` at the last change seen.
    fn watch(&self, client: &ureq::Agent, version: &mut String) -> Result<()> {
        let seconds = fastrand::u64(WATCH_SECONDS..2 * WATCH_SECONDS);
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let mut changes = BufReader::new(self.get(client, &query, Duration::from_secs(seconds) + PATIENCE)?);
        self.up.set(1);
        loop {
            self.known.set(self.pods.lock().len() as i64);
            let mut line = Vec::new();
            if changes.by_ref().take(MAX_EVENT).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            let (object, deleted) = match serde_json::from_slice(&line).context("reading a change")? {
                Change::Added(object) | Change::Modified(object) => (object, Some(false)),
                Change::Deleted(object) => (object, Some(true)),
                Change::Bookmark(object) => (object, None),
                Change::Error(refusal) => bail!(refusal),
            };
            if let Some(deleted) = deleted {
                self.pods.update(&object, deleted);
            }
            *version = object.metadata.resource_version;
        }
    }

    /// Made anew after each failure, which a change of certificate authority would cause.
    fn client(&self) -> Result<ureq::Agent> {
        let roots = self.ca_file.as_deref().map(certificates).transpose()?.map_or(RootCerts::WebPki, Into::into);
        // A proxy that is set for pushes is seldom the way to the cluster's own API.
        let config = crate::http::client(roots).proxy(None).http_status_as_error(false).max_redirects(0);
        Ok(config.timeout_connect(Some(PATIENCE)).build().into())
    }

    fn token(&self) -> Result<Option<String>> {
        self.token_file.as_deref().map(secret::read).transpose()
    }

    fn get(&self, client: &ureq::Agent, query: &[(&str, &str)], timeout: Duration) -> Result<impl Read + use<>> {
        let mut request =
            client.get(&self.url).query("fieldSelector", &self.selector).query_pairs(query.iter().copied());
        if let Some(token) = self.token()? {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.config().timeout_global(Some(timeout)).build().call()?;
        let retry_after = crate::http::retry_after(response.headers());
        let (code, body) = (response.status().as_u16(), response.into_body().into_reader());
        if code != 200 {
            let told = serde_json::from_reader(BufReader::new(body.take(4096))).unwrap_or_default();
            bail!(Refusal { code, retry_after, ..told });
        }
        Ok(body)
    }
}
