//! What Unsloth adds to PEFT's config: the order of the columns of `B` for fused experts.
//!
//! Unsloth once trained with each expert's columns side by side, and now interleaves them as PEFT
//! does. The tensors have the same names and shapes either way, so only the config can tell.

use serde_json::Value;

use crate::common::error::{Error, Result, bail, ensure, error};
use crate::io::fields::Fields;
use crate::io::json;
use crate::update::module::CONFIG;
use crate::update::target::Packing;

const LAYOUT: &str = "lora_B_layout";
const DETAIL: &str = "unsloth_fused_expert_lora";
const GROUPED: &str = "grouped_by_expert";
const RANK_MAJOR: &str = "rank_major";
const MERGE: &str = "merge the adapter with Unsloth";

/// The parameters that Unsloth trains with code of its own. It leaves any others to PEFT.
const OWN_PARAMETERS: [&str; 2] = ["gate_up_proj", "down_proj"];

/// What a config says about the packing of expert factors. The default is a config from PEFT.
#[derive(Default)]
pub struct ExpertLayouts {
    is_from_unsloth: bool,
    /// The layout of all parameters, or null.
    common: Value,
    /// The object that describes each parameter, or null.
    detail: Value,
}

impl ExpertLayouts {
    pub fn parse(fields: &mut Fields) -> Self {
        let mut get = |name| fields.get(name).cloned().unwrap_or_default();
        let (mapping, mut common, mut detail) = (get("auto_mapping"), get(LAYOUT), get(DETAIL));
        // PEFT drops unknown fields when it saves again, but keeps the copies in `auto_mapping`.
        if common.is_null() && detail.is_null() {
            (common, detail) = (mapping[LAYOUT].clone(), mapping[DETAIL].clone());
        }
        let is_from_unsloth = !json::is_off(&mapping["unsloth_fixed"]) || !detail.is_null();
        Self { is_from_unsloth, common, detail }
    }

    /// How the factors of a parameter are packed, given the number of experts and the rank of each.
    pub fn packing(&self, parameter: &str, count: usize, rank: usize) -> Result<Packing> {
        let entry = &self.detail["parameters"][parameter];
        let (stated_count, a_layout) = (&entry["num_experts"], &self.detail["lora_A_layout"]);
        ensure!(
            stated_count.is_null() || json::count(stated_count) == Some(count),
            InvalidAdapter,
            "the factors of {parameter} are for {count} experts of rank {rank}, but {DETAIL} in {CONFIG} gives {} experts; use the config that was saved with these weights",
            json::show(stated_count)
        );
        ensure!(
            a_layout.is_null() || a_layout == GROUPED,
            Unsupported,
            "lora_A_layout is {}, which lorafuse does not know; {MERGE}",
            json::show(a_layout)
        );
        // At rank 1 the two orders are the same.
        if rank == 1 || (entry.is_null() && !OWN_PARAMETERS.contains(&parameter)) {
            return Ok(Packing::RankMajor);
        }
        let places = [&entry[LAYOUT], &self.detail[LAYOUT], &self.common];
        let mut stated = places.into_iter().filter(|layout| !layout.is_null());
        let Some(layout) = stated.next() else {
            return if self.is_from_unsloth { Err(unmarked()) } else { Ok(Packing::RankMajor) };
        };
        if let Some(other) = stated.find(|other| *other != layout) {
            bail!(
                InvalidAdapter,
                "{CONFIG} gives {parameter} both {} and {} as its {LAYOUT}; correct the one that training did not use",
                json::show(layout),
                json::show(other)
            );
        }
        match layout.as_str() {
            Some(GROUPED) => Ok(Packing::GroupedByExpert),
            Some(RANK_MAJOR) => Ok(Packing::RankMajor),
            _ => bail!(
                Unsupported,
                "the {LAYOUT} of {parameter} is {}, and lorafuse knows only {GROUPED} and {RANK_MAJOR}; {MERGE}",
                json::show(layout)
            ),
        }
    }
}

fn unmarked() -> Error {
    let error = error!(
        InvalidAdapter,
        r#"Unsloth has packed the factors of experts in two orders, and {CONFIG} does not say which these have. Add "{LAYOUT}": "{GROUPED}" to it if unsloth_zoo 2026.9.5 or older trained the adapter with its own expert code, or "{LAYOUT}": "{RANK_MAJOR}" if a newer one trained it, or PEFT's code did, as with UNSLOTH_MOE_LORA_MERGED=1"#
    );
    error.about(LAYOUT)
}
