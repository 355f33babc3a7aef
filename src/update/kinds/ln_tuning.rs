//! LN tuning: each module that the config names, usually a norm, is replaced by a trained copy.

use std::collections::HashSet;

use super::{Kind, Method};
use crate::common::error::{Result, ensure};
use crate::common::names;
use crate::update::module::Module;
use crate::update::target::{Change, Target};

/// The role of every tensor of a copy.
pub const COPY: &str = "ln_tuning_layers";

pub const KIND: Kind = Kind {
    method: Method::LnTuning,
    peft_type: ("LN_TUNING", None),
    tensors: &[COPY],
    alpha_field: None,
    is_add_on: false,
    reader: |_, _| Box::new(read),
};

/// The module, any adapter's name, and the path within the module, of a tensor in a copy. PEFT drops
/// the adapter's name only where a single name follows it.
pub fn split_copy(key: &str) -> Option<(&str, Option<&str>, &str)> {
    let (module, inner) = key.split_once(".ln_tuning_layers.")?;
    Some(match inner.split_once('.') {
        Some((adapter_name, inner)) => (module, Some(adapter_name), inner),
        None => (module, None, inner),
    })
}

fn read(module: &mut Module) -> Result<Vec<Target>> {
    let (mut targets, mut paths) = (Vec::new(), HashSet::new());
    for (_, tensor) in module.tensors.extract_if(.., |(role, _)| *role == COPY) {
        let inner = split_copy(&tensor.name).map_or("weight", |(.., inner)| inner);
        let path = names::join(module.path, inner);
        ensure!(
            paths.insert(path.clone()),
            InvalidAdapter,
            "{} and another tensor are duplicates of {path}; remove one of them",
            tensor.name
        );
        let parameter = names::leaf(&path).to_owned().into();
        let change = Change::Saved { tensor, is_frozen: false };
        targets.push(Target { parameter, ..Target::weight(names::parent(&path), change, 1.0) });
    }
    Ok(targets)
}
