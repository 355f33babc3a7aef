//! Publishes a model's folder as one commit. The crate hf-hub speaks the protocol for writing.

mod card;
mod source;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use hf_hub::repository::{AddSource, CommitOperation};
use hf_hub::{HFClient, HFError, HFResult, RepoTypeModel};
use walkdir::WalkDir;

use super::fault::{Fault, LOG_IN};
use super::http::{Remote, USER_AGENT, root_cause};
use super::retry::Retries;
use super::settings::Settings;
use crate::catalog::config;
use crate::common::error::{Error, ErrorKind, IoContext, Result, bail, ensure, error};
use crate::common::options;
use crate::container::{Checkpoint, files};
use crate::exec::RunOptions;
use crate::hub::event::Observer;
use source::Sources;

const BRANCH: &str = "main";
/// How often a request looks whether it has been cancelled.
const POLL: Duration = Duration::from_millis(100);

/// A repository that exists, and that the user's token may write to.
pub struct Writable {
    name: String,
    settings: Settings,
}

impl Writable {
    /// Makes the repository unless it exists. `name` is `ORG/NAME`.
    pub fn create(name: &str, private: bool) -> Result<Self> {
        let settings = Settings::for_writing();
        if let Some(variable) = settings.offline {
            bail!(InvalidArgument, "cannot upload to {name}, as {variable} is set; unset it");
        }
        ensure!(
            settings.token.is_some(),
            Destination,
            "uploading to {name} needs a token; {LOG_IN}"
        );
        let remote = Remote::new(&settings, name)?;
        let this = Self { name: name.into(), settings };
        this.request(&RunOptions::new(), async |client| {
            let request = client.create_repository().repo_id(name).repo_type(RepoTypeModel);
            request.private(private).exist_ok(true).send().await
        })?;

        // That a repository exists shows neither who may write to it nor who may read it.
        match this.ask(|| remote.get(remote.xet_write_token_url(BRANCH))) {
            Err(Fault::Status { status, .. }) if [401, 403].contains(&status.as_u16()) => {
                return Err(this.denied(status));
            }
            // A hub without Xet has no such route. Any other fault shows when the upload starts.
            Ok(_) | Err(_) => {}
        }
        ensure!(
            !private || this.ask(|| remote.is_private(BRANCH)).map_err(|it| this.failed(it))?,
            Destination,
            "{name} exists and is public; make it private in its settings on the hub, choose another name, or leave out {}",
            options::private()
        );
        Ok(this)
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.settings.endpoint.trim_end_matches('/'), self.name)
    }

    pub fn upload(&self, folder: &Path, options: &RunOptions) -> Result<()> {
        let checkpoint = Checkpoint::open(folder)?;
        ensure!(
            checkpoint.path().is_dir() && !folder.join(config::PIPELINE_FILE).exists(),
            Unsupported,
            "{} is a GGUF model, a single file or a pipeline, and only the folder of one safetensors model is uploaded; use `hf upload`",
            folder.display()
        );
        let card = card::text(&self.name, folder, &checkpoint.catalog().provenance.record)?;
        let mut added = local_files(folder, options)?;
        added.insert(card::FILE.into(), AddSource::bytes(card));

        let remote = Remote::new(&self.settings, &self.name)?;
        let present = self.ask(|| remote.listing(BRANCH)).map_err(|fault| self.failed(fault))?;
        let stale = present.into_keys().filter(|it| !added.contains_key(it) && is_loaded(it));
        let mut operations: Vec<_> = stale.map(CommitOperation::delete).collect();
        let add = |(path_in_repo, source)| CommitOperation::Add { path_in_repo, source };
        operations.extend(added.into_iter().map(add));

        let (owner, name) = hf_hub::split_id(&self.name);
        self.request(options, async |client| {
            let repository = client.model(owner, name);
            let commit = repository.create_commit().operations(operations);
            commit.commit_message("Upload a model fused by lorafuse").send().await.map(drop)
        })
    }

    /// Reads from the hub, with the retries of a download.
    fn ask<T>(&self, request: impl Fn() -> Result<T, Fault>) -> Result<T, Fault> {
        Retries::new(&self.name, &Observer::default()).run(request)
    }

    /// Runs a call of hf-hub on this thread, until it ends or is cancelled.
    fn request<T>(
        &self,
        options: &RunOptions,
        call: impl AsyncFnOnce(HFClient) -> HFResult<T>,
    ) -> Result<T> {
        let runtime = tokio::runtime::Runtime::new().map_err(|error| self.failed(error))?;
        let cancelled = async {
            while options.proceed().is_ok() {
                tokio::time::sleep(POLL).await;
            }
        };
        let outcome = runtime.block_on(async {
            tokio::select! {
                outcome = async { call(self.client()?).await } => Some(outcome),
                () = cancelled => None,
            }
        });
        runtime.shutdown_background();
        match outcome {
            Some(Ok(value)) => Ok(value),
            Some(Err(error)) if options.proceed().is_ok() => Err(self.explain(&error)),
            _ => bail!(Cancelled, "interrupted while uploading to {}", self.name),
        }
    }

    fn client(&self) -> HFResult<HFClient> {
        let Settings { endpoint, token, timeout, .. } = &self.settings;
        let http = reqwest::Client::builder().user_agent(USER_AGENT).read_timeout(*timeout);
        let builder = HFClient::builder().endpoint(endpoint).client(http.build()?);
        token.iter().fold(builder, |builder, token| builder.token(token)).build()
    }

    fn explain(&self, error: &HFError) -> Error {
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                self.denied(context.status)
            }
            HFError::Request { source, .. } => self.failed(Fault::Connection(root_cause(source))),
            error => self.failed(error),
        }
    }

    fn denied(&self, status: reqwest::StatusCode) -> Error {
        error!(
            Destination,
            "the hub does not let this token write to {} (HTTP {}); check the name, and {LOG_IN} with a token that may write",
            self.name,
            status.as_u16()
        )
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Io, format_args!("cannot upload to {}: {cause}", self.name))
    }
}

/// The folder's files by their paths in the repository. The hub keeps its own `.gitattributes`.
fn local_files(folder: &Path, options: &RunOptions) -> Result<BTreeMap<String, AddSource>> {
    let mut found = BTreeMap::new();
    for entry in WalkDir::new(folder).follow_links(true) {
        let entry = entry.or_cannot("read", folder)?;
        let relative = entry.path().strip_prefix(folder).expect("a walk stays in its folder");
        let is_skipped = [card::FILE, files::GIT_ATTRIBUTES].map(Path::new).contains(&relative);
        if entry.file_type().is_file() && !is_skipped && !files::is_private(relative) {
            let name = relative.to_str().ok_or_else(|| {
                error!(
                    Unsupported,
                    "the name of {} is not UTF-8; rename it",
                    entry.path().display()
                )
            })?;
            let size = entry.metadata().or_cannot("read", entry.path())?.len();
            found.insert(name.to_owned(), (entry.into_path(), size));
        }
    }
    let sources = Sources::new(found.values().map(|(_, size)| size).sum(), options);
    Ok(found.into_iter().map(|(name, (path, size))| (name, sources.of(path, size))).collect())
}

/// Whether a loader would take this file of a repository for a part of the model. An earlier
/// upload's must go, and all else there is the owner's.
fn is_loaded(name: &str) -> bool {
    let path = Path::new(name);
    let is_model_or_adapter = name.ends_with(".safetensors")
        || name.ends_with(".index.json")
        || name.starts_with("pytorch_model")
        || name.starts_with("adapter_");
    files::is_needed(path)
        || files::is_in_module(path)
        || (is_model_or_adapter && !name.contains('/'))
}
