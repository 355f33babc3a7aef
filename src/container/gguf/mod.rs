//! A GGUF file, or the numbered files that one has been split into, as llama.cpp loads them.

mod layout;
mod locate;
#[cfg(feature = "hub-client")]
pub mod remote;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::output::{Fused, Output, SideFiles};
#[cfg(feature = "hub-client")]
use super::remote::{Fetch, Selection};
use super::{Checkpoint, Container, Opened, damage};
use crate::catalog::config::Config;
use crate::catalog::{Catalog, Entry};
use crate::codec::ggml;
use crate::common::error::{ErrorKind, Result, ensure, error, printable};
use crate::common::part::Part;
use crate::family::diffusion;
use crate::io::gguf::metadata::{ARCHITECTURE, Metadata};
use crate::io::gguf::{self, Header};
use crate::io::header::Stored;
use crate::io::input::Input;
use crate::record::{self, Provenance, Record};

const KIND: ErrorKind = ErrorKind::InvalidCheckpoint;
const RECORD: &str = "lorafuse.record";
/// In each file of a split model: its number from 0, the number of files, and that of all tensors.
const SPLIT_NUMBER: &str = "split.no";
const SPLIT_FILES: &str = "split.count";
const SPLIT_TENSORS: &str = "split.tensors.count";

pub struct Gguf;

impl Container for Gguf {
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        locate::locate(path)?.map(|file| read(&file)).transpose()
    }

    #[cfg(feature = "hub-client")]
    fn select(&self, _: &[String], _: Fetch) -> Result<Option<Selection>> {
        // A repository has a model in many types, so its id has to name one. See `remote::choose`.
        Ok(None)
    }
}

/// One file of a model.
#[derive(Debug)]
struct File {
    path: PathBuf,
    metadata: Metadata,
    data_start: u64,
    /// In the order of its header.
    tensors: Vec<(Arc<Stored>, Entry)>,
}

/// The first holds the model's metadata.
#[derive(Debug)]
struct Files(Vec<File>);

impl Opened for Files {
    /// The tokenizer and the settings are in the metadata.
    fn side_files(&self, _: &Checkpoint) -> Result<SideFiles> {
        Ok(SideFiles::default())
    }

    fn lay_out(&self, _: &Checkpoint, fused: Fused) -> Result<Output> {
        layout::lay_out(&self.0, fused)
    }
}

/// Where the tensors of a header are, each with its entry in a catalog.
pub fn tensors(
    input: &Arc<Input>,
    header: &Header,
    kind: ErrorKind,
) -> Result<Vec<(Arc<Stored>, Entry)>> {
    let damaged = |why: String| gguf::damaged(input, kind, why);
    let (alignment, mut end) = (gguf::alignment(&header.metadata), 0);
    let mut all = Vec::with_capacity(header.tensors.len());
    for gguf::Tensor { name, type_id, shape, offset } in &header.tensors {
        let storage = ggml::storage(*type_id).ok_or_else(|| {
            error!(
                Unsupported,
                "{}: {name} is of ggml's type {type_id}, whose size lorafuse does not know; use a file in another type, such as Q4_K_M or Q8_0",
                input.path().display()
            )
        })?;
        let entry = ggml::entry(storage, shape).ok_or_else(|| {
            damaged(format!("the rows of {name} are not whole blocks of {storage}"))
        })?;
        // llama.cpp demands this too. It also rules out tensors that overlap.
        if *offset != end {
            return Err(damaged(format!("{name} does not follow the tensor before it")));
        }
        let (offset, bytes) = (header.data_start + offset, storage.bytes(shape));
        if offset + bytes > input.len() {
            let len = input.len();
            return Err(damaged(format!("it has {len} bytes, and ends before {name} does")));
        }
        end += bytes.next_multiple_of(alignment);
        let Part { name, dtype, shape } = storage.parts(name, shape).remove(0);
        let (name, shape, input) = (name.into(), shape.into(), input.clone());
        all.push((Arc::new(Stored { name, dtype, shape, input, offset }), entry));
    }
    Ok(all)
}

fn read_file(path: &Path) -> Result<File> {
    damage::check_is_downloaded(path, KIND)?;
    let input = Arc::new(Input::at(path)?);
    let header = gguf::read(&input, KIND)?;
    let tensors = tensors(&input, &header, KIND)?;
    Ok(File {
        path: path.into(),
        metadata: header.metadata,
        data_start: header.data_start,
        tensors,
    })
}

/// All the files of the model that has this one.
fn read_files(path: &Path) -> Result<Vec<File>> {
    let given = read_file(path)?;
    let count = given.metadata.count(SPLIT_FILES).unwrap_or(1);
    if count <= 1 {
        return Ok(vec![given]);
    }
    let mut files = Vec::new();
    for (number, path) in locate::parts(path, count)?.into_iter().enumerate() {
        let file = read_file(&path)?;
        let agrees = |key| file.metadata.count(key) == given.metadata.count(key);
        ensure!(
            file.metadata.count(SPLIT_NUMBER) == Some(number as u64)
                && [SPLIT_FILES, SPLIT_TENSORS].into_iter().all(agrees),
            InvalidCheckpoint,
            "{} is not part {} of the same model as {}; fetch all the parts again",
            path.display(),
            number + 1,
            given.path.display()
        );
        files.push(file);
    }
    Ok(files)
}

fn read(path: &Path) -> Result<Checkpoint> {
    let files = read_files(path)?;
    let (path, metadata) = (files[0].path.clone(), &files[0].metadata);
    let shown = path.display();
    ensure!(
        !gguf::is_adapter(metadata),
        InvalidCheckpoint,
        "{shown} is an adapter and not a model; are the model and the adapter the wrong way round?"
    );
    let all = || files.iter().flat_map(|file| &file.tensors);
    let tensors: BTreeMap<_, _> = all().map(|(it, _)| (it.name.clone(), it.clone())).collect();
    let stated = metadata.count(SPLIT_TENSORS).filter(|_| files.len() > 1);
    ensure!(
        all().count() == tensors.len() && stated.is_none_or(|it| it == tensors.len() as u64),
        InvalidCheckpoint,
        "the parts of {shown} do not hold each of its tensors once; fetch all the parts again"
    );
    ensure!(!tensors.is_empty(), InvalidCheckpoint, "{shown} holds no tensor");

    let mut warnings = Vec::new();
    let record = Record::read(metadata.text(RECORD).map(str::trim_end).into_iter()).unwrap_or_else(
        |warning| {
            warnings.push(printable(&format!("{shown}: {warning}")));
            Record::default()
        },
    );
    let name = locate::model_name(&locate::file_name(&path)).and_then(record::name::of_text);
    let catalog = Catalog {
        entries: Arc::new(all().map(|(it, entry)| (it.name.clone(), entry.clone())).collect()),
        config: Config::of_metadata(metadata.clone()),
        form: None,
        is_whole: true,
        provenance: Arc::new(Provenance { name, record }),
        folder: None,
    };
    // stable-diffusion.cpp writes no metadata.
    ensure!(
        metadata.text(ARCHITECTURE).is_some() || diffusion::is_model(&catalog),
        InvalidCheckpoint,
        "{shown} does not state {ARCHITECTURE}, so it is not a model; give the model's own GGUF file"
    );
    tracing::debug!(?path, files = files.len(), tensors = tensors.len(), "opened a checkpoint");
    Ok(Checkpoint {
        catalog,
        tensors,
        shards: files.iter().map(|file| locate::file_name(&file.path)).collect(),
        inputs: files.iter().map(|file| file.path.clone()).collect(),
        warnings,
        headers_of: None,
        path,
        opened: Box::new(Files(files)),
    })
}
