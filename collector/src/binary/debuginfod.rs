//! Fetches debug files from debuginfod servers, into the cache folder that gdb and other clients share.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, io};

use super::{DebugFinder, Located};
use crate::event::BuildId;

/// What is asked for, which is also its name in the cache.
const DEBUG_FILE: &str = "debuginfo";
const EXECUTABLE: &str = "executable";

const MAX_DOWNLOAD: u64 = 4 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server may have to unpack a package before it answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a missing file, or a server that failed, is not asked for again.
const RETRY_AFTER: Duration = Duration::from_secs(600);
const DEFAULT_MAX_UNUSED: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, thiserror::Error)]
pub enum FetchFailure {
    #[error("no debuginfod server has its debug file")]
    Missing,
    #[error("a debuginfod server failed: {0}")]
    Server(String),
    #[error("a debuginfod server sent a file that is not its debug file")]
    WrongFile,
    #[error("debuginfod's cache cannot be written ({0}): set DEBUGINFOD_CACHE_PATH")]
    Cache(io::ErrorKind),
}

impl From<io::Error> for FetchFailure {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.kind())
    }
}

pub struct Debuginfod {
    servers: Vec<Server>,
    cache: Option<PathBuf>,
}

struct Server {
    url: String,
    /// Spares every further file the same timeout.
    failed: Mutex<Option<(Instant, FetchFailure)>>,
}

impl Debuginfod {
    pub fn new(urls: &[String], cache: Option<PathBuf>) -> Self {
        let server = |url: &String| Server { url: url.trim_end_matches('/').to_owned(), failed: Mutex::default() };
        // The list may also hold directives such as `ima:enforcing`.
        Self { servers: urls.iter().filter(|url| url.contains("://")).map(server).collect(), cache }
    }

    /// The folder that debuginfod-find(1) describes.
    pub fn standard_cache() -> Option<PathBuf> {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        path("DEBUGINFOD_CACHE_PATH")
            .or_else(|| Some(path("HOME")?.join(".debuginfod_client_cache")).filter(|older| older.is_dir()))
            .or_else(|| {
                Some(path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")))?.join("debuginfod_client"))
            })
    }

    /// The debug file with this build id. None when no server is set.
    pub fn fetch(&self, finder: &mut DebugFinder<'_>, id: &BuildId) -> Option<Result<Located, FetchFailure>> {
        let found = |path| finder.at(path, id).ok_or(FetchFailure::WrongFile);
        (!self.servers.is_empty()).then(|| self.fetch_from_any(id, DEBUG_FILE).and_then(found))
    }

    /// Where the binary with this build id now is, if a server has it.
    pub fn executable(&self, id: &BuildId) -> Option<PathBuf> {
        (!self.servers.is_empty()).then(|| self.fetch_from_any(id, EXECUTABLE).ok())?
    }

    fn fetch_from_any(&self, id: &BuildId, kind: &str) -> Result<PathBuf, FetchFailure> {
        let cache = self.cache.as_ref().ok_or(FetchFailure::Cache(io::ErrorKind::NotFound))?;
        let folder = cache.join(id.to_string());
        let path = folder.join(kind);
        // Clients note a miss with an empty file.
        match fs::metadata(&path) {
            Ok(cached) if cached.len() > 0 && DebugFinder::has_build_id(&path, id) => return Ok(path),
            Ok(miss) if miss.len() == 0 && age(miss.modified()) < RETRY_AFTER => return Err(FetchFailure::Missing),
            _ => {}
        }
        remove_unused(cache);
        fs::create_dir_all(&folder)?;
        let mut failure = FetchFailure::Missing;
        for server in &self.servers {
            let mut download = tempfile::NamedTempFile::new_in(&folder)?;
            match server.download(id, kind, download.as_file_mut()) {
                Ok(false) => {}
                Ok(true) if !DebugFinder::has_build_id(download.path(), id) => failure = FetchFailure::WrongFile,
                Ok(true) => {
                    download.persist(&path).map_err(io::Error::from)?;
                    return Ok(path);
                }
                Err(reason) => failure = reason,
            }
        }
        if matches!(failure, FetchFailure::Missing) {
            tempfile::NamedTempFile::new_in(&folder)?.persist(&path).map_err(io::Error::from)?;
        }
        Err(failure)
    }
}

impl Server {
    /// False if the server does not have the file.
    fn download(&self, id: &BuildId, kind: &str, into: &mut fs::File) -> Result<bool, FetchFailure> {
        let failed = || self.failed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, failure)) = failed().as_ref().filter(|(when, _)| when.elapsed() < RETRY_AFTER) {
            return Err(failure.clone());
        }
        log::info!("asking a debuginfod server for {id}");
        let config = crate::http::client(ureq::tls::RootCerts::WebPki)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_global(Some(DOWNLOAD_TIMEOUT))
            .build();
        let request = config.new_agent().get(format!("{}/buildid/{id}/{kind}", self.url));
        let outcome = request.call().and_then(|response| {
            Ok(io::copy(&mut response.into_body().into_with_config().limit(MAX_DOWNLOAD).reader(), into)?)
        });
        match outcome {
            Ok(_) => Ok(true),
            Err(ureq::Error::StatusCode(404)) => Ok(false),
            Err(error) => {
                let failure = FetchFailure::Server(error.to_string());
                *failed() = Some((Instant::now(), failure.clone()));
                Err(failure)
            }
        }
    }
}

/// Keeps the cache to the age that its own setting gives, as every client does.
fn remove_unused(cache: &Path) {
    let setting = fs::read_to_string(cache.join("max_unused_age_s")).ok().and_then(|text| text.trim().parse().ok());
    let max_unused = setting.map_or(DEFAULT_MAX_UNUSED, Duration::from_secs);
    let folders: Vec<_> = fs::read_dir(cache).into_iter().flatten().flatten().collect();
    for (folder, kind) in folders.iter().flat_map(|folder| [(folder, DEBUG_FILE), (folder, EXECUTABLE)]) {
        let path = folder.path().join(kind);
        if folder.file_type().is_ok_and(|kind| kind.is_dir())
            && fs::symlink_metadata(&path).is_ok_and(|file| age(file.accessed()) > max_unused)
        {
            // Another client may have got there first, or may keep other files in the folder.
            let _ = fs::remove_file(path).and_then(|()| fs::remove_dir(folder.path()));
        }
    }
}

fn age(time: io::Result<SystemTime>) -> Duration {
    time.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}
