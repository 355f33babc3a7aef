//! LN tuning: each module that the config names, usually a norm, is replaced by a trained copy.

use super::{Kind, Method};
use crate::common::error::Result;
use crate::common::names;
use crate::update::module::{Module, Tensors};
use crate::update::target::{Change, Target};

const COPY: &str = "ln_tuning_layers";

pub const KIND: Kind = Kind {
    method: Method::LnTuning,
    peft_type: ("LN_TUNING", None),
    tensors: &[COPY, "ln_tuning_layers.bias"],
    alpha_field: None,
    is_add_on: false,
    reader: |_, _| Box::new(read),
};

fn read(module: &mut Module) -> Result<Vec<Target>> {
    let roles = KIND.tensors.iter();
    let tensors: Tensors = roles.filter_map(|it| Some((*it, module.take_optional(it)?))).collect();
    let targets = tensors.into_iter().map(|(_, tensor)| {
        // Some norms have another name for their weight, such as `scale`.
        let parameter = names::leaf(&tensor.name).to_owned().into();
        let change = Change::Saved { tensor, is_frozen: false };
        Target { parameter, ..Target::weight(module.path, change, 1.0) }
    });
    Ok(targets.collect())
}
