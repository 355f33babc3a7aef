//! Where each tensor of the result goes. The base's shards keep their names and their order, and a
//! tensor that keeps its size usually keeps its offset, which lets a file system share its blocks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use crate::format::header;
use crate::format::json::{self, Object};
use crate::plan::step::{Source, Step};
use crate::storage::Part;
use crate::{Checkpoint, Plan};

pub struct Shard {
    pub name: String,
    pub header: Vec<u8>,
    pub len: u64,
}

pub struct Shards<'a> {
    pub files: Vec<Shard>,
    /// The shard and the offset of each tensor.
    pub places: HashMap<String, (usize, u64)>,
    /// In the order that they are written.
    pub steps: Vec<&'a Step>,
    /// The index's name and text.
    pub index: Option<(String, String)>,
}

impl<'a> Shards<'a> {
    pub fn new(plan: &'a Plan, checkpoint: &Checkpoint) -> Self {
        // New tensors follow the last one of the last shard that is in use.
        let last = plan.steps.iter().filter_map(|step| checkpoint.shard_of(&step.name)).max();
        let last = last
            .or(checkpoint.shards.keys().next_back().map(String::as_str))
            .unwrap_or(crate::checkpoint::SINGLE_FILE);
        let mut contents = BTreeMap::<_, Vec<_>>::new();
        for part in plan.steps.iter().flat_map(Step::outputs) {
            let offset = checkpoint.tensor(&part.name).map_or(u64::MAX, |tensor| tensor.offset);
            contents
                .entry(checkpoint.shard_of(&part.name).unwrap_or(last))
                .or_default()
                .push((offset, part));
        }

        let (mut files, mut places) = (Vec::new(), HashMap::new());
        for (name, mut parts) in contents {
            parts.sort_by_key(|(offset, _)| *offset);
            let mut parts: Vec<Part> = parts.into_iter().map(|(_, part)| part).collect();
            let base = checkpoint.shards.get(name);
            let is_as_before = base.is_some_and(|base| {
                base.tensors.iter().map(|tensor| tensor.part()).eq(parts.iter().cloned())
            });
            if !is_as_before {
                // Wide types first, so that each tensor is aligned.
                parts.sort_by_key(|part| Reverse(part.dtype.bits()));
            }
            let metadata = base.map(|base| base.metadata.clone()).unwrap_or_default();
            let header = header::write(
                &metadata,
                &parts,
                base.filter(|_| is_as_before).map_or(0, |base| base.data_start),
            );
            let mut len = header.len() as u64;
            for part in parts {
                let bytes = part.bytes();
                places.insert(part.name, (files.len(), len));
                len += bytes;
            }
            files.push(Shard { name: name.into(), header, len });
        }

        let mut steps: Vec<_> = plan.steps.iter().collect();
        steps.sort_by_key(|step| places[&step.name]);
        // transformers finds shards only through an index.
        let given = checkpoint.index.as_ref();
        let index = (given.is_some() || checkpoint.shards.len() > 1).then(|| {
            let mut metadata = given.map(|index| index.metadata.clone()).unwrap_or_default();
            metadata.insert("total_size".into(), plan.report.bytes.into());
            let is_reshaped =
                |step: &&Step| !matches!(&step.source, Source::Base(name) if *name == step.name);
            if plan.is_stage() || steps.iter().any(is_reshaped) {
                metadata.shift_remove("total_parameters");
            }
            let map: BTreeMap<_, _> =
                places.iter().map(|(name, (file, _))| (name, &files[*file].name)).collect();
            let fields = Object::from_iter([
                ("metadata".into(), metadata.into()),
                ("weight_map".into(), json!(map)),
            ]);
            (
                given.map_or(crate::checkpoint::INDEX, |index| &index.file).to_owned(),
                json::to_text(&fields),
            )
        });
        Self { files, places, steps, index }
    }
}
