//! Applies a family's table to one component, whose blocks it counts.

use std::collections::{BTreeSet, HashMap};

use super::components::{Component, Kind};
use super::families::{Family, has};
use super::prefixes::after;
use super::tables::{self, Change, Rule};
use crate::catalog::Catalog;
use crate::common::names;

/// No UNet has more layers in one level.
const LAYERS: usize = 16;

/// One tensor under its original name, and the tensors that diffusers has in its place.
#[derive(Debug, PartialEq)]
pub struct Link {
    pub original: String,
    pub parts: Vec<String>,
    /// It is never [`Change::SwappedInLast`].
    pub change: Change,
}

struct Block {
    original: String,
    diffusers: String,
    rules: &'static [Rule],
    is_last: bool,
}

/// The two sets of names of one component.
pub struct Naming {
    is_original: bool,
    /// By the component's own name for each. The empty name holds the rules for the top.
    blocks: HashMap<String, Block>,
}

impl Naming {
    /// `None` if only one set of names is known.
    pub fn of(catalog: &Catalog, component: &Component) -> Option<Self> {
        let table = match component.family {
            Some(Family::Sd15 | Family::Sd2 | Family::Sdxl) => tables::UNET,
            Some(Family::Sd3) => tables::SD3,
            Some(Family::Flux) => tables::FLUX,
            Some(Family::Wan) => tables::WAN,
            None if component.kind == Kind::Text && component.is_original => tables::OPEN_CLIP,
            Some(Family::QwenImage) | None => return None,
        };
        let mut naming = Self { is_original: component.is_original, blocks: HashMap::new() };
        naming.add(String::new(), String::new(), table.top, false);
        for (original, diffusers, rules) in table.stacks {
            let own = if naming.is_original { original } else { diffusers };
            let all = numbers(catalog, component, own);
            for at in &all {
                let is_last = all.last() == Some(at);
                naming.add(format!("{original}.{at}"), format!("{diffusers}.{at}"), rules, is_last);
            }
        }
        if component.family.is_some_and(Family::is_unet) {
            naming.add_unet(catalog, component)?;
        }
        Some(naming)
    }

    fn add(&mut self, original: String, diffusers: String, rules: &'static [Rule], is_last: bool) {
        let own = if self.is_original { &original } else { &diffusers }.clone();
        self.blocks.insert(own, Block { original, diffusers, rules, is_last });
    }

    /// The original counts a UNet's layers and samplers through all of its levels.
    fn add_unet(&mut self, catalog: &Catalog, component: &Component) -> Option<()> {
        let has = |path: String| has(catalog, &component.prefix, &path);
        let is_original = self.is_original;
        let per_level = (1..=LAYERS).find(|at| match is_original {
            true => has(format!("input_blocks.{at}.0.op")) || !has(format!("input_blocks.{at}")),
            false => !has(format!("down_blocks.0.resnets.{}", at - 1)),
        })?;
        let levels: BTreeSet<_> = match is_original {
            true => numbers(catalog, component, "output_blocks")
                .iter()
                .map(|at| at / per_level)
                .collect(),
            false => numbers(catalog, component, "up_blocks"),
        };
        let mut add = |original: String, diffusers: String, rules| {
            self.add(original, diffusers, rules, false)
        };
        add("middle_block.0".into(), "mid_block.resnets.0".into(), tables::RESNET);
        add("middle_block.1".into(), "mid_block.attentions.0".into(), &[]);
        add("middle_block.2".into(), "mid_block.resnets.1".into(), tables::RESNET);
        for level in levels.into_iter().filter(|level| *level < LAYERS) {
            let (first, end) = (level * per_level, (level + 1) * per_level);
            let (down, up) = (format!("down_blocks.{level}"), format!("up_blocks.{level}"));
            let sides = [("input_blocks", &down, first + 1), ("output_blocks", &up, first)];
            for (stack, block, start) in sides {
                for (layer, at) in (start..end).enumerate() {
                    add(
                        format!("{stack}.{at}.0"),
                        format!("{block}.resnets.{layer}"),
                        tables::RESNET,
                    );
                    add(format!("{stack}.{at}.1"), format!("{block}.attentions.{layer}"), &[]);
                }
            }
            add(format!("input_blocks.{end}.0.op"), format!("{down}.downsamplers.0.conv"), &[]);
            let last = format!("output_blocks.{}", end - 1);
            let has_attention = has(format!("{last}.2")) || has(format!("{up}.attentions"));
            let at = 1 + usize::from(has_attention);
            add(format!("{last}.{at}.conv"), format!("{up}.upsamplers.0.conv"), &[]);
        }
        Some(())
    }

    /// The link that one of the component's own tensors is in.
    pub fn link(&self, path: &str) -> Link {
        let mut outer =
            std::iter::successors(Some(names::parent(path)), |it| Some(names::parent(it)));
        let (own, block) =
            outer.find_map(|it| self.blocks.get_key_value(it)).expect("the top is a block");
        let inner = after(path, own);
        let matched = block.rules.iter().find_map(|rule| {
            let sides = if self.is_original { &[rule.original] } else { rule.parts };
            let side = sides.iter().find(|side| names::is_within(inner, side))?;
            Some((rule, after(inner, side)))
        });
        let (rule, rest) =
            matched.unwrap_or((&Rule { original: "", parts: &[""], change: Change::None }, inner));
        let whole = |block: &str, name: &str| names::join(&names::join(block, name), rest);
        Link {
            original: whole(&block.original, rule.original),
            parts: rule.parts.iter().map(|part| whole(&block.diffusers, part)).collect(),
            change: match rule.change {
                Change::SwappedInLast if block.is_last => Change::Swapped,
                Change::SwappedInLast => Change::None,
                change => change,
            },
        }
    }
}

/// The numbers of the blocks in a stack.
fn numbers(catalog: &Catalog, component: &Component, stack: &str) -> BTreeSet<usize> {
    let stack = component.key(stack);
    let number = |key| names::number(after(key, &stack).split('.').next()?);
    catalog.names_in(&stack).filter_map(number).collect()
}
