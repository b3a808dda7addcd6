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
    let pods = Arc::new(Pods { chosen: pod_label.clone(), by_uid: Mutex::default() });
    let watcher = Watcher {
        url: format!("{}/api/v1/pods", server.trim_end_matches('/')),
        selector: format!("spec.nodeName={node}"),
        token_file: kube_token_file.clone().or_else(|| of_account("token")),
        ca_file: kube_ca_file.clone().or_else(|| of_account("ca.crt")),
        pods: pods.clone(),
        up: register(registry, "kubernetes_watch_up", "Whether the watch on this node's pods is open"),
        errors: register(registry, "kubernetes_errors", "Lists and watches of pods that failed"),
        known: register(registry, "kubernetes_pods", "Pods that are known, lately deleted ones included"),
    };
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
}

struct Watcher {
    url: String,
    selector: String,
    token_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    pods: Arc<Pods>,
    up: Gauge,
    errors: Counter,
    known: Gauge,
}

impl Watcher {
    fn run(&self) {
        let (mut pause, mut last_complaint) = (FIRST_PAUSE, String::new());
        loop {
            let began = Instant::now();
            let Err(error) = self.list_and_watch();
            self.up.set(0);
            if began.elapsed() > 2 * PATIENCE {
                (pause, last_complaint) = (FIRST_PAUSE, String::new());
            }
            // That history has been compacted away is routine, and a fresh list is the cure.
            if error.downcast_ref::<Refusal>().is_none_or(|refusal| refusal.code != GONE) {
                self.errors.inc();
                let complaint = format!("{error:#}");
                if complaint != last_complaint {
                    log::warn!("new pods go unlabelled until {} answers: {}", self.url, printable(&complaint));
                }
                last_complaint = complaint;
            }
            // A fleet that lost its server at one moment must not return at one moment.
            std::thread::sleep(pause.mul_f64(0.5 + fastrand::f64()));
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn list_and_watch(&self) -> Result<std::convert::Infallible> {
        let client = self.client()?;
        // Version 0 is served from the API server's cache, where any other list would read all pods from etcd.
        let body = self.get(&client, &[("resourceVersion", "0")], PATIENCE)?;
        let list: List = serde_json::from_reader(BufReader::new(body.take(MAX_LIST))).context("reading the pods")?;
        self.pods.replace(&list.items.unwrap_or_default());
        let mut version = list.metadata.resource_version;
        loop {
            let began = Instant::now();
            self.watch(&client, &mut version)?;
            ensure!(began.elapsed() > Duration::from_secs(1), "the watch ended at once");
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
        let (code, body) = (response.status().as_u16(), response.into_body().into_reader());
        if code != 200 {
            bail!(Refusal { code, ..serde_json::from_reader(BufReader::new(body.take(4096))).unwrap_or_default() });
        }
        Ok(body)
    }
}
