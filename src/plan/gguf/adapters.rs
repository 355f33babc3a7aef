//! A GGUF adapter has the converter's order of rows. This puts it back into transformers' order,
//! which takes the base's numbers of heads.

use std::collections::HashMap;

use super::effects::reorder;
use crate::adapter::Member;
use crate::catalog::Catalog;
use crate::codec::describe;
use crate::common::error::{Problems, Result, ensure};
use crate::common::names;
use crate::family::gguf::{self, Origin};
use crate::plan::place::{Placed, Placements};
use crate::update::converted::inverse;

/// Refuses an adapter of another architecture, whose names and shapes may fit all the same.
/// `original` is the base in transformers' terms.
pub fn check(members: &[Member], base: &Catalog, original: &Catalog) -> Result<()> {
    for contents in members.iter().map(|member| &member.contents) {
        let Some(own) = contents.hints.converted_to else { continue };
        original.config.fields()?;
        ensure!(
            own.is_made_from(&original.config),
            Mismatch,
            "{} is for the architecture {}, but the base is {}; use the base that the adapter was trained on",
            contents.label(),
            own.name,
            gguf::stated(&base.config).or(base.model_type()).unwrap_or("of no stated type")
        );
    }
    Ok(())
}

pub fn restore_order(
    members: &[Member],
    original: &Catalog,
    placements: &mut Placements,
    problems: &mut Problems,
) {
    for (number, Member { contents, .. }) in members.iter().enumerate() {
        let Some(architecture) = contents.hints.converted_to else { continue };
        let origins =
            contents.tensors.iter().filter_map(|it| architecture.origin(names::parent(&it.name)));
        let origins: HashMap<_, _> = origins.map(|origin| (origin.path.clone(), origin)).collect();
        for (key, all) in &mut *placements {
            for placed in all.iter_mut().filter(|placed| placed.adapter == number) {
                let restored =
                    origins.get(&*placed.path).map(|it| restore(placed, it, key, original));
                problems.keep(restored.transpose().map_err(|error| error.within(key)));
            }
        }
    }
}

fn restore(placed: &mut Placed, origin: &Origin, key: &str, original: &Catalog) -> Result<()> {
    // Nothing is computed for a tensor in an absent shard.
    let Some(order) = origin.order().filter(|_| !original.is_absent(key)) else { return Ok(()) };
    let len = describe(original, key)?.1.get(order.axis()).copied().unwrap_or(0);
    let sources = order.sources(len, origin.layer, &original.config)?;
    reorder(&mut placed.effect, &inverse(&sources), order.axis() == 0, key)
}
