//! Downloads from Xet, the store of chunks from which the hub serves large files.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use xet::XetError;
use xet::xet_session::{XetFileDownloadGroup, XetFileInfo, XetSessionBuilder};

use super::fault::{Fault, Proceed};
use super::http::Remote;
use super::settings::Settings;

const POLL: Duration = Duration::from_millis(100);

impl From<XetError> for Fault {
    fn from(error: XetError) -> Self {
        match error {
            XetError::Io(cause) => Self::Cache(std::io::Error::other(cause)),
            error => Self::Xet(error.to_string()),
        }
    }
}

/// Makes one attempt to fetch a whole file of this commit into `path`.
pub fn download(
    remote: &Remote,
    settings: &Settings,
    commit: &str,
    file: XetFileInfo,
    path: &Path,
    progress: Proceed,
) -> Result<(), Fault> {
    let token_url = remote.xet_token_url(commit);
    let access = remote.json(remote.get(token_url.clone())?)?;
    let (Some(store), Some(token), Some(expiry)) =
        (access["casUrl"].as_str(), access["accessToken"].as_str(), access["exp"].as_u64())
    else {
        return Err(Fault::Xet("the hub gave no token for it".into()));
    };
    let session = XetSessionBuilder::new().with_cache_dir(&settings.xet_cache).build()?;
    let group = (session.new_file_download_group()?)
        .with_endpoint(store)
        .with_token_info(token, expiry)
        .with_token_refresh_url(token_url, remote.authorization.clone())
        .build_blocking()?;
    group.download_file_to_path_blocking(file, path.into())?;
    watch(&group, settings.timeout, progress).inspect_err(|_| _ = session.abort())
}

/// Waits for the download for as long as bytes keep coming.
fn watch(group: &XetFileDownloadGroup, timeout: Duration, progress: Proceed) -> Result<(), Fault> {
    let ((sender, outcome), finishing) = (mpsc::channel(), group.clone());
    std::thread::Builder::new()
        .spawn(move || _ = sender.send(finishing.finish_blocking()))
        .map_err(|error| Fault::Xet(error.to_string()))?;
    let (mut counts, mut last_change) = ((0, 0), Instant::now());
    loop {
        match outcome.recv_timeout(POLL) {
            Ok(result) => return Ok(result.map(drop)?),
            Err(RecvTimeoutError::Disconnected) => return Err(Fault::Xet("it panicked".into())),
            Err(RecvTimeoutError::Timeout) => {}
        }
        // Xet writes in blocks of up to 64 MB, which take minutes to arrive on a slow line. So the
        // bytes that have been received count as well as those that have been written.
        let report = group.progress();
        let now = (report.total_bytes_completed, report.total_transfer_bytes_completed);
        progress(now.0.max(now.1))?;
        if now != counts {
            (counts, last_change) = (now, Instant::now());
        } else if last_change.elapsed() >= timeout {
            return Err(Fault::Silence(timeout));
        }
    }
}
