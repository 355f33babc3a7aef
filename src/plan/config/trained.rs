//! What the result takes from a `config.json` that training saved beside an adapter.
//!
//! That file describes the model as it was loaded for training, which may have been quantized or
//! had another type. So only the settings that training changes on purpose are taken. A trainer's
//! arguments can state some of the same settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::editor::{Editor, value_at};
use crate::adapter::Member;
use crate::catalog::comparison::{Difference, LABELS, differences, say_the_same};
use crate::catalog::config;
use crate::common::error::{ErrorKind, Problems, Result, ensure};
use crate::common::words::listed;
use crate::container::damage;
use crate::io::json::{self, Object};
use crate::plan::side::arguments;
use crate::plan::sizes::Sizes;

/// The model's config, as it was during the training of an adapter.
pub struct Trained {
    path: PathBuf,
    pub fields: Object,
}

pub fn read(members: &[Member]) -> Result<Vec<Trained>> {
    let (mut problems, kind) = (Problems::default(), ErrorKind::InvalidAdapter);
    let beside = members.iter().filter_map(|member| member.contents.beside.as_ref());
    let mut all = Vec::new();
    for beside in beside.filter(|beside| beside.settings.contains(Path::new(config::FILE))) {
        let path = beside.folder.join(config::FILE);
        let fields = damage::check(&path, kind).and_then(|()| json::read_object(&path, kind));
        all.extend(problems.keep(fields).map(|fields| Trained { path, fields }));
    }
    let stated = arguments::of(members).filter(|it| !it.config.is_empty());
    all.extend(stated.map(|it| Trained { path: it.path.clone(), fields: it.config.clone() }));
    problems.finish().map(|()| all)
}

/// Takes the settings that training changed, as far as the result's tensors allow.
pub fn carry(all: &[Trained], base: &Object, sizes: &Sizes, editor: &mut Editor) -> Result<()> {
    let mut carried = BTreeMap::<String, (Value, &Path)>::new();
    for Trained { path, fields } in all {
        let has_right_labels = label_count(fields).is_none_or(|count| count == sizes.labels);
        for difference in differences(fields, base) {
            if !difference.is_trainable() || !fits(&difference, sizes, has_right_labels) {
                continue;
            }
            let (field, value) = (difference.path(), difference.wanted);
            let (first, origin) = carried.entry(field.clone()).or_insert((value.clone(), path));
            ensure!(
                say_the_same(first, &value),
                Mismatch,
                "{} and {} change {field} in different ways, and the result can have only one; remove that field from the file that it should not follow",
                origin.display(),
                path.display()
            );
            let file = path.file_name().unwrap_or_default().display();
            editor.set(&field, value, &format!(" (from the adapter's {file})"));
        }
    }
    Ok(())
}

fn label_count(fields: &Object) -> Option<usize> {
    let named = fields.get("id2label").and_then(Value::as_object).map(Object::len);
    named.or_else(|| json::count(fields.get("num_labels")?))
}

/// Whether the result would still load with this value.
fn fits(difference: &Difference, sizes: &Sizes, has_right_labels: bool) -> bool {
    if LABELS.contains(&&*difference.field) {
        // transformers 4 writes its default labels into every nested config.
        has_right_labels && difference.level.is_empty()
    } else if difference.field == "pad_token_id" {
        json::count(&difference.wanted).zip(sizes.rows).is_none_or(|(id, rows)| id < rows)
    } else {
        !sizes.is_size(&difference.path())
    }
}

/// Warns of the remaining settings that differed from the base's during training, and that the
/// result does not get.
pub fn name_others(all: &[Trained], base: &Object, editor: &mut Editor) {
    for Trained { path, fields } in all {
        let others = differences(fields, base).into_iter().filter(|difference| {
            let Difference { level, field, wanted, found } = difference;
            let is_label = LABELS.contains(&field.as_str());
            // A field that the base lacks is most likely a default that a newer version writes out.
            let is_changed = if is_label {
                level.is_empty()
            } else {
                !found.is_null() || difference.is_trainable()
            };
            let is_harmless =
                field.starts_with('_') || field.contains("drop") || field == "architectures";
            let is_in_result = say_the_same(wanted, value_at(&editor.fields, &difference.path()));
            is_changed && !is_harmless && !is_in_result
        });
        let others = listed(others.map(|it| format!("{} = {}", it.path(), json::show(&it.wanted))));
        if !others.is_empty() {
            editor.warnings.push(format!(
                "{} also has {others}, which the result does not get; if the adapter was trained on this base and needs that, set it in the result's {}",
                path.display(),
                config::FILE
            ));
        }
    }
}
