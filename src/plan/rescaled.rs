//! Layers that rescale their weight or its output. An unmerged update acts after that and a fused
//! one would act before, so no stored weight is right. Only the models' own classes show this.

use serde_json::Value;

use crate::adapter::update::{Change, Target};
use crate::error::{Result, ensure};
use crate::{Catalog, Dialect, names};

pub fn check(catalog: &Catalog, dialect: Dialect, target: &Target, key: &str) -> Result<()> {
    let (config, module) = (&catalog.config, names::parent(key));
    let is_type =
        |starts: &[&str]| config.is_type(|name| starts.iter().any(|start| name.starts_with(start)));
    let is_rescaled = match (dialect, &target.change) {
        (Dialect::Peft, Change::Update(..)) if names::is_token_embedding(module) => {
            is_type(&["muse_glimmer", "muse_spark", "inkling"])
        }
        (Dialect::Peft, Change::Update(..)) if names::is_head(module) => is_type(&["dory"]),
        (Dialect::Peft, Change::Update(..)) => {
            catalog.shape(key).is_some_and(|shape| shape.len() == 4)
                && config.is_type(|name| name == "bit")
        }
        // mlx-lm normalises these heads each time that it loads them.
        (Dialect::MlxLm, _) if names::is_head(module) => {
            (is_type(&["baichuan_m1"]) && !super::quantization::is_packed(catalog, key))
                || (is_type(&["bailing_moe"])
                    && config.all("norm_head").contains(&&Value::Bool(true)))
        }
        _ => false,
    };
    ensure!(
        !is_rescaled,
        Unsupported,
        "this model rescales {key} when it is used, which would also rescale a fused update; run the adapter unmerged"
    );
    Ok(())
}
