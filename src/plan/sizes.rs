//! The sizes of the result's tables and heads, which its config has to state.

use std::collections::{BTreeMap, BTreeSet};

use super::place::{Effect, Placements};
use super::tying::TiedEmbeddings;
use crate::catalog::Catalog;
use crate::catalog::config::NESTED;
use crate::codec::describe;
use crate::common::error::{Result, ensure};
use crate::common::names;
use crate::family::architecture::Architecture;
use crate::family::roles;
use crate::io::json;

pub const VOCABULARY: &str = "vocab_size";
const LABELS: &str = "num_labels";

#[derive(Default)]
pub struct Sizes {
    /// The size of the vocabulary, if it is not the base's.
    pub vocabulary: Option<usize>,
    /// The other sizes that are not the base's, by the paths of their fields.
    pub others: BTreeMap<String, usize>,
    /// The number of the result's labels, and whether that is not the base's.
    pub labels: usize,
    pub has_new_labels: bool,
    /// How many token ids the result has a row for, if that is known.
    pub rows: Option<usize>,
    /// The modules that an adapter may resize, because a field is known to state their size.
    pub resizable: BTreeSet<String>,
    /// The paths of all such fields.
    fields: BTreeSet<String>,
}

/// A table or an output layer of the result, whose rows a field of the config states.
struct Table {
    key: String,
    field: String,
    /// How many rows it has beyond the field's value.
    extra: usize,
}

/// The shapes of tensors before and after the fusion.
struct Shapes<'a> {
    catalog: &'a Catalog,
    placements: &'a Placements,
    /// Keys that the result gains, each with the key that it starts as a copy of.
    copies: &'a BTreeMap<String, String>,
}

impl Shapes<'_> {
    fn saved(&self, key: &str) -> Option<&[usize]> {
        self.placements.get(key)?.iter().find_map(|placed| match &placed.effect {
            Effect::Saved { tensor, .. } => Some(tensor.shape.as_slice()),
            Effect::Update { .. } => None,
        })
    }

    fn base(&self, key: &str) -> Option<Vec<usize>> {
        let origin = self.copies.get(key).map_or(key, String::as_str);
        describe(self.catalog, origin).ok().map(|(_, shape)| shape.into_vec())
    }

    fn stated(&self, field: &str) -> Option<usize> {
        json::count(self.catalog.config.all(field).first()?)
    }

    /// Requires that this axis of a tensor, if the result has it, ends up with `count` entries.
    fn check(&self, key: &str, axis: usize, count: usize, noun: &str, remedy: &str) -> Result<()> {
        let shape = self.saved(key).map(Vec::from).or_else(|| self.base(key));
        let found = shape.and_then(|shape| shape.get(axis).copied()).unwrap_or(count);
        ensure!(
            found == count,
            Mismatch,
            "the adapter resizes the model to {count} {noun}, but {key} would have {found}; {remedy}"
        );
        Ok(())
    }

    /// A head that the result's class does not use may keep its size.
    fn vocabulary(&self, pair: &TiedEmbeddings, uses_head: bool) -> Result<Option<usize>> {
        let base_rows = |key: &str| self.base(key)?.first().copied();
        let before = base_rows(&pair.embedding).or_else(|| self.stated(VOCABULARY));
        let resized = |key: &str| {
            let rows = *self.saved(key)?.first()?;
            (Some(rows) != base_rows(key).or(before)).then_some(rows)
        };
        let Some(tokens) = resized(&pair.embedding).or_else(|| resized(&pair.head)) else {
            return Ok(None);
        };
        if !uses_head {
            return Ok(Some(tokens));
        }
        // A masked language model keeps the head's bias one level further out.
        let head = names::parent(&pair.head);
        let biases = [head, names::parent(head)].map(|module| names::join(module, "bias"));
        for key in [&pair.embedding, &pair.head].into_iter().chain(&biases) {
            self.check(key, 0, tokens, "tokens", "save it with save_embedding_layers=True")?;
        }
        self.check(
            "final_logits_bias",
            1,
            tokens,
            "tokens",
            "resize the base in transformers, save it, and fuse into that",
        )?;
        Ok(Some(tokens))
    }

    /// The number of labels of a classifier that an adapter saved.
    fn labels(&self, tables: &[Table]) -> Result<Option<usize>> {
        let is_known = |key: &str| tables.iter().any(|it| it.key == key && it.field == LABELS);
        // Of several layers in a classifier, the one that gives the labels sorts last.
        let last = self.placements.keys().rev().find_map(|key| {
            let module = key.strip_suffix(".weight")?;
            let &[labels, _, ..] = self.saved(key)? else { return None };
            (roles::is_label_layer(module) || is_known(key)).then_some((module, labels))
        });
        let Some((module, labels)) = last else { return Ok(None) };
        self.check(&names::join(module, "bias"), 0, labels, "labels", "save the adapter again")?;
        Ok(Some(labels))
    }

    fn rows(&self, key: &str) -> Option<usize> {
        self.saved(key).map(Vec::from).or_else(|| self.base(key))?.first().copied()
    }

    /// A field's path in this config. An older one may keep the text model's fields at its top.
    fn as_stated(&self, path: &str) -> String {
        let is_there =
            |level: &&str| !NESTED.contains(level) || !self.catalog.config.all(level).is_empty();
        path.split('.').filter(is_there).collect::<Vec<_>>().join(".")
    }

    /// The result's tables that the model's classes know. A key on disk and a path in memory may
    /// differ by the model's prefix and wrappers, and an adapter's own path shows any other change.
    fn tables(&self, model: &Architecture) -> Vec<Table> {
        let prefixes: BTreeSet<_> = model.own_prefixes().collect();
        let bare = |path: &str| {
            let parts =
                path.split('.').filter(|it| !roles::is_wrapper(it) && !prefixes.contains(it));
            parts.collect::<Vec<_>>().join(".")
        };
        let placed =
            self.placements.iter().filter_map(|(key, all)| Some((&**key, &*all.first()?.path)));
        let mut keys = BTreeMap::<_, BTreeSet<_>>::new();
        for (key, path) in self.catalog.names().map(|key| (key, key)).chain(placed) {
            if let Some(module) = path.strip_suffix(".weight")
                && names::split_at_layer(module).is_none()
            {
                keys.entry(bare(module)).or_default().insert(key);
            }
        }
        let mut tables = Vec::new();
        for (module, field, extra) in model.sizes() {
            let field = self.as_stated(&field);
            let found = keys.get(&bare(&module)).into_iter().flatten();
            tables.extend(found.map(|key| Table {
                key: (*key).into(),
                field: field.clone(),
                extra,
            }));
        }
        tables
    }

    /// The new value of each field that states the size of a resized table.
    fn resized(&self, tables: &[Table]) -> Result<BTreeMap<String, usize>> {
        let mut sizes = BTreeMap::new();
        for Table { key, field, extra } in tables.iter().filter(|table| table.field != LABELS) {
            let rows = self.saved(key).and_then(<[usize]>::first).copied();
            let is_resized =
                |rows: &usize| self.base(key).is_none_or(|it| it.first() != Some(rows));
            let Some(size) = rows.filter(is_resized).and_then(|it| it.checked_sub(*extra)) else {
                continue;
            };
            for other in tables.iter().filter(|other| other.field == *field) {
                let bias = names::join(names::parent(&other.key), "bias");
                for key in [&other.key, &bias] {
                    let remedy =
                        "save that module with the adapter too, by naming it in modules_to_save";
                    self.check(key, 0, size + other.extra, &format!("rows of {field}"), remedy)?;
                }
            }
            sizes.insert(field.clone(), size);
        }
        Ok(sizes)
    }

    /// The number of rows of the head in a model that has no token embedding, such as a speech
    /// model.
    fn lone_head(&self) -> Option<usize> {
        let is_head = |key: &&str| key.strip_suffix(".weight").is_some_and(roles::is_head);
        let placed = self.placements.keys().map(|key| &**key);
        self.rows(placed.chain(self.catalog.names()).find(is_head)?)
    }
}

impl Sizes {
    /// `class` is the result's, if that is not the base's.
    pub fn of(
        catalog: &Catalog,
        class: Option<&str>,
        pair: Option<&TiedEmbeddings>,
        placements: &Placements,
        copies: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let shapes = Shapes { catalog, placements, copies };
        let model = class.and_then(|class| Architecture::with_class(&catalog.config, class));
        let has_new_class = model.is_some();
        let model = model.or_else(|| Architecture::of(&catalog.config));
        let mut placed = placements.values().flatten();
        let has_saved = placed.any(|placed| matches!(placed.effect, Effect::Saved { .. }));
        let tables = model.as_ref().filter(|_| has_saved).map(|model| shapes.tables(model));
        let tables = tables.unwrap_or_default();

        // A few models give their embedding or their head a size of its own.
        let is_special = |key: &str| {
            let mut own = tables.iter().filter(|table| table.key == key);
            own.any(|table| names::leaf(&table.field) != VOCABULARY || table.extra > 0)
        };
        let (vocabulary, rows) = match pair {
            Some(pair) if is_special(&pair.embedding) || is_special(&pair.head) => {
                (None, shapes.rows(&pair.embedding))
            }
            Some(pair) => {
                let uses_head = !has_new_class
                    || shapes.saved(&pair.head).is_some()
                    || tables.iter().any(|table| table.key == pair.head);
                let vocabulary = shapes.vocabulary(pair, uses_head)?;
                (vocabulary, vocabulary.or_else(|| shapes.rows(&pair.embedding)))
            }
            None => {
                let rows = shapes.lone_head();
                let is_saved =
                    |key: &str| roles::is_head(names::parent(key)) && shapes.saved(key).is_some();
                let is_replaced = placements.keys().any(|key| is_saved(key) && !is_special(key));
                (rows.filter(|rows| is_replaced && Some(*rows) != shapes.stated(VOCABULARY)), rows)
            }
        };
        let named =
            catalog.config.all("id2label").last().and_then(|it| Some(it.as_object()?.len()));
        // transformers assumes two labels if the config gives no number.
        let before = named.or_else(|| shapes.stated(LABELS)).unwrap_or(2);
        let labels = shapes.labels(&tables)?.unwrap_or(before);
        Ok(Self {
            vocabulary,
            others: shapes.resized(&tables)?,
            labels,
            has_new_labels: labels != before,
            rows,
            resizable: tables.iter().map(|table| names::parent(&table.key).into()).collect(),
            fields: model
                .iter()
                .flat_map(Architecture::sizes)
                .map(|it| shapes.as_stated(&it.1))
                .collect(),
        })
    }

    pub fn are_changed(&self) -> bool {
        self.vocabulary.is_some() || !self.others.is_empty() || self.has_new_labels
    }

    /// Whether the field at this path states the size of a table, and so must follow that table.
    pub fn is_size(&self, path: &str) -> bool {
        self.fields.contains(path)
    }
}
