//! Where each tensor of the result goes. The base's shards keep their names and their order, and a
//! tensor that keeps its size usually keeps its offset or moves by whole blocks, which lets a file
//! system share them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::json;

use super::locate::{INDEX, Index, SINGLE_FILE};
use crate::catalog::config::{self, Config};
use crate::codec;
use crate::common::part::Part;
use crate::container::Checkpoint;
use crate::container::output::{Content, Fused, Output, Shard};
use crate::io::header::{self, Header, Metadata};
use crate::io::json::{self, Object};
use crate::io::staging::Kind;
use crate::record;

/// How the keys begin under which image tools keep a hash of the file's tensors.
const HASHES: [&str; 3] = ["modelspec.hash_", "sshs_model_hash", "sshs_legacy_hash"];

/// Where ComfyUI lists the layers that are quantized.
const QUANTIZED_LAYERS: &str = "_quantization_metadata";

pub fn lay_out(
    checkpoint: &Checkpoint,
    kind: Kind,
    headers: &BTreeMap<String, Header>,
    index: Option<&Index>,
    fused: Fused,
) -> Output {
    let Fused { weights, keeps_parameter_count, config, changed, record, side, .. } = fused;
    // New weights follow the last one of the last shard that is in use.
    let home = |key: &str| {
        let companions = || codec::companions(checkpoint.catalog(), key);
        checkpoint
            .shard_of(key)
            .or_else(|| companions().iter().find_map(|it| checkpoint.shard_of(it)))
    };
    let last = weights.iter().filter_map(|weight| home(weight.name)).max();
    let last = last.or(headers.keys().next_back().map(String::as_str)).unwrap_or(SINGLE_FILE);
    let mut contents = BTreeMap::<_, Vec<_>>::new();
    let mut changed_shards = BTreeSet::new();
    for weight in weights {
        for part in weight.storage.parts(weight.name, weight.shape) {
            let offset = checkpoint.tensor(&part.name).map_or(u64::MAX, |tensor| tensor.offset);
            let shard =
                checkpoint.shard_of(&part.name).or_else(|| home(weight.name)).unwrap_or(last);
            contents.entry(shard).or_default().push((offset, part));
            changed_shards.extend(changed.contains(weight.name).then_some(shard));
        }
    }

    // A longer header moves a shard's tensors, which rules out cloning the file. So one shard alone
    // gets the record: the one that has room from an earlier record, or the smallest that changes.
    let cost = |(name, parts): &(&&str, &Vec<(u64, Part)>)| {
        let has_record =
            headers.get(**name).is_some_and(|it| it.metadata.contains_key(record::KEY));
        let is_changed = changed_shards.contains(**name);
        (!has_record, !is_changed, parts.iter().map(|(_, part)| part.bytes()).sum::<u64>())
    };
    let holder = contents.iter().min_by_key(cost).map(|(name, _)| *name);

    let mut output = Output { kind, shards: Vec::new(), places: HashMap::new(), side };
    for (name, mut parts) in contents {
        parts.sort_by_key(|(offset, _)| *offset);
        let parts: Vec<_> = parts.into_iter().map(|(_, part)| part).collect();
        let base = headers.get(name);
        let mut metadata = base.map(|base| base.metadata.clone()).unwrap_or_default();
        if changed_shards.contains(name) {
            if parts.iter().all(|part| part.dtype.bits() > 8) {
                metadata.remove(QUANTIZED_LAYERS);
            }
            metadata.retain(|key, _| !HASHES.iter().any(|start| key.starts_with(start)));
        }
        if let Some(record) = record {
            set_record(&mut metadata, (holder == Some(name)).then_some(record));
        }
        add_shard(&mut output, name, parts, base, &metadata);
    }
    if let Some(text) = config.and_then(Config::text) {
        output.side.files.insert(config::FILE.into(), Content::Text(text.into()));
    }
    // transformers finds shards only through an index.
    if index.is_some() || headers.len() > 1 {
        let text = index_text(&output, index, keeps_parameter_count);
        let name = index.map_or(INDEX, |index| &index.file);
        output.side.files.insert(name.into(), Content::Text(text));
    }
    output
}

fn set_record(metadata: &mut Metadata, record: Option<&str>) {
    metadata.remove(record::KEY);
    if let Some(record) = record {
        // transformers 4 accepts a file with no metadata, but not metadata with no format.
        metadata.entry("format".into()).or_insert_with(|| "pt".into());
        metadata.insert(record::KEY.into(), record.into());
    }
}

/// `base` is the header of the base's shard of the same name.
fn add_shard(
    output: &mut Output,
    name: &str,
    mut parts: Vec<Part>,
    base: Option<&Header>,
    metadata: &Metadata,
) {
    let as_before = base
        .filter(|base| base.tensors.iter().map(|tensor| tensor.part()).eq(parts.iter().cloned()));
    if as_before.is_none() {
        // Wide types first, so that each tensor is aligned.
        parts.sort_by_key(|part| Reverse(part.dtype.bits()));
    }
    // If tensors come, go or change, those before the first difference still move by whole blocks.
    let like = as_before.or(base.filter(|base| base.data_start.is_multiple_of(8)));
    let header = header::write(metadata, &parts, like.map(|base| base.data_start));
    let mut len = header.len() as u64;
    for part in parts {
        let bytes = part.bytes();
        output.places.insert(part.name, (output.shards.len(), len));
        len += bytes;
    }
    output.shards.push(Shard { name: name.into(), header, len });
}

fn index_text(output: &Output, base: Option<&Index>, keeps_parameter_count: bool) -> String {
    let mut metadata = base.map(|index| index.metadata.clone()).unwrap_or_default();
    let bytes: u64 = output.shards.iter().map(|shard| shard.len - shard.header.len() as u64).sum();
    metadata.insert("total_size".into(), bytes.into());
    if !keeps_parameter_count {
        metadata.shift_remove("total_parameters");
    }
    let places = output.places.iter().map(|(name, (shard, _))| (name, &output.shards[*shard].name));
    json::to_text(&Object::from_iter([
        ("metadata".into(), metadata.into()),
        ("weight_map".into(), json!(places.collect::<BTreeMap<_, _>>())),
    ]))
}
