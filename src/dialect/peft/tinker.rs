//! Tinker's adapters. They are in PEFT's files, but have Tinker's own names for some modules, and
//! hold the factors of a layer's experts as stacks.

use std::borrow::Cow;
use std::sync::Arc;

use crate::common::error::Result;
use crate::common::names;
use crate::dialect::reading::keys::Sorted;
use crate::family::roles;
use crate::io::header::Stored;
use crate::update::factor::matrix::Matrix;
use crate::update::module::{Module, Tensors, expect_shape};
use crate::update::target::{Change, Experts, Packing, Target};

const HEAD: &str = "unembed_tokens";
/// Tools that convert Tinker's adapters may keep its stacks, under the last three of these names.
const STACKS: [&str; 6] = ["w1", "w2", "w3", "gate_proj", "down_proj", "up_proj"];
const ATTENTION: [&str; 4] = ["q_proj", "k_proj", "v_proj", "o_proj"];

/// The tensors without Tinker's placeholders. If a model's experts have no gate, Tinker saves
/// empty factors for the `w3` of every layer.
pub fn without_placeholders(tensors: &[Arc<Stored>]) -> Cow<'_, [Arc<Stored>]> {
    let is_w3 = |tensor: &&Arc<Stored>| {
        let endings = [".experts.w3.lora_A.weight", ".experts.w3.lora_B.weight"];
        endings.iter().any(|end| tensor.name.ends_with(end))
    };
    let mut w3 = tensors.iter().filter(is_w3).peekable();
    if w3.peek().is_some() && w3.all(|tensor| tensor.count() == 0) {
        tensors.iter().filter(|tensor| !is_w3(tensor)).cloned().collect()
    } else {
        tensors.into()
    }
}

/// Whether a module's factors are stacks, with a matrix for each expert.
pub fn is_stack(module: &str, tensors: &Tensors) -> bool {
    names::leaf(names::parent(module)) == "experts"
        && STACKS.contains(&names::leaf(module))
        && tensors.iter().any(|(role, tensor)| *role == "lora_A" && tensor.shape.len() == 3)
}

fn is_head(module: &str) -> bool {
    names::leaf(module) == HEAD
        && names::parent(module).split('.').all(|part| part.is_empty() || roles::is_wrapper(part))
}

/// Translates the names of an adapter that Tinker saved.
pub struct Names {
    experts_have_gates: bool,
}

impl Names {
    /// Gives `None` unless the adapter has a module that only Tinker saves.
    pub fn of(sorted: &Sorted, had_placeholders: bool) -> Option<Self> {
        let mut modules = sorted.factors.iter();
        let is_own =
            modules.any(|((module, _), tensors)| is_head(module) || is_stack(module, tensors));
        is_own.then_some(Self { experts_have_gates: !had_placeholders })
    }

    /// The name that transformers has for a module, if Tinker's is another.
    pub fn usual(&self, module: &str, tensors: &Tensors) -> Option<String> {
        let (parent, leaf) = (names::parent(module), names::leaf(module));
        if is_head(module) {
            Some("lm_head".into())
        } else if is_stack(module, tensors) {
            let projection = match leaf {
                "w1" if self.experts_have_gates => "gate_proj",
                "w1" | "w3" => "up_proj",
                "w2" => "down_proj",
                _ => return None,
            };
            Some(names::join(parent, projection))
        } else if names::leaf(parent) == "attn" && ATTENTION.contains(&leaf) {
            // This is Tinker's name for the attention of GPT-OSS.
            Some(format!("{}.self_attn.{leaf}", names::parent(parent)))
        } else {
            None
        }
    }
}

/// Reads `A [experts, rank, in]` and `B [experts, out, rank]`. A factor whose first axis is 1 is
/// shared by all experts.
pub fn read_stack(module: &mut Module) -> Result<Target> {
    let [a, b] = module.take(["lora_A", "lora_B"])?;
    let (a_count, rank, inputs) = (a.shape[0], a.shape[1], a.shape[2]);
    let fits = matches!(b.shape[..], [b_count, _, b_rank]
        if b_rank == rank && (b_count == a_count || b_count == 1 || a_count == 1));
    let count = if a_count == 1 { "experts".into() } else { format!("{a_count} or 1") };
    expect_shape(&b, fits, format_args!("[{count}, out, {rank}]"))?;
    let packing = match (a_count, b.shape[0]) {
        (1, 2..) => Packing::SharedA,
        (2.., 1) => Packing::SharedB,
        _ => Packing::Stacked,
    };
    let experts = Experts {
        count: a_count.max(b.shape[0]),
        a: Matrix::with_cols(&a, inputs),
        b: Matrix::with_cols(&b, rank),
        packing,
    };
    let scale = module.scales.scale(module.config_path, rank)?;
    Ok(Target::weight(module.path, Change::Experts(experts.into()), scale))
}
