//! PEFT's tensors. Each kind of update lists its tensors under PEFT's names, so this only has to
//! find a module's kind and hand the module to its reader.

use std::collections::HashSet;
use std::sync::Arc;

use super::site::{Site, Sites};
use super::tinker;
use crate::common::error::Result;
use crate::common::names;
use crate::dialect::Dialect;
use crate::dialect::reading::expert_layouts::ExpertLayouts;
use crate::dialect::reading::keys::{self, Roles, Sorted};
use crate::dialect::reading::settings::Settings;
use crate::dialect::reading::{Parsed, Reading};
use crate::io::fields::Fields;
use crate::io::header::{Metadata, Stored};
use crate::update::factor::matrix::Matrix;
use crate::update::factor::pair::Pair;
use crate::update::kinds::lora::Lora;
use crate::update::kinds::{self, KINDS, Kind, Method, Reader};
use crate::update::module::{Module, Tensors, expect_shape};
use crate::update::target::{Change, Experts, Frame, Target};

/// What PEFT takes alpha to be if a config does not state it.
pub const DEFAULT_ALPHA: f64 = 8.0;

pub const ROLES: Roles = Roles {
    find: |part| KINDS.iter().flat_map(|kind| kind.tensors).copied().find(|role| *role == part),
    dependent: None,
};

pub fn read(
    tensors: &[Arc<Stored>],
    metadata: &Metadata,
    mut settings: Settings,
) -> Result<Parsed> {
    // PEFT began to apply a model's embedding scale in 0.18, which also began to record its version.
    settings.hints.may_skip_embedding_scale = settings.hints.peft_version.is_none();
    settings.default_alpha = (settings.dialect == Some(Dialect::Peft)).then_some(DEFAULT_ALPHA);
    let unconfigured = || KINDS.iter().map(|kind| (kind.reader)(&mut Fields::default(), None));
    let readers = settings.readers.take().unwrap_or_else(|| unconfigured().collect());

    let used = tinker::without_placeholders(tensors);
    let mut sorted = keys::sort(&used, &ROLES)?;
    let tinker_names = tinker::Names::of(&sorted, used.len() < tensors.len());
    let (mut reading, scales) = Reading::start(&sorted, metadata, &settings)?;
    let (shared, mut emptied) = (take_shared(&mut sorted), HashSet::new());
    let sites = Sites::new(&settings, &sorted.attentions);
    let mut groups = sorted.factors.into_iter().peekable();
    while let Some(((path, depth), tensors)) = groups.next() {
        let (mut depths, mut nested) = (vec![depth], vec![tensors]);
        while let Some(((_, depth), tensors)) = groups.next_if(|((next, _), _)| *next == path) {
            depths.push(depth);
            nested.push(tensors);
        }
        let sites = reading.problems.keep(sites.of(&path, &depths).map_err(|e| e.about(&path)));
        for (tensors, site) in nested.into_iter().zip(sites.unwrap_or_default()) {
            let usual = tinker_names.as_ref().filter(|_| site == Site::Layer);
            let usual = usual.and_then(|names| names.usual(&path, &tensors));
            let site = match site {
                Site::Layer if tinker::is_stack(&path, &tensors) => Site::Stack,
                _ if usual.is_some() => Site::Renamed,
                _ => site,
            };
            let is_named_by_parent =
                site == Site::AttentionOutput || is_in_selected_wrapper(&path, &settings);
            let config_path = if is_named_by_parent { names::parent(&path) } else { &path };
            let mut module = Module {
                path: usual.as_deref().unwrap_or(&path),
                config_path,
                tensors,
                scales: &scales,
            };
            let is_own = |kind: &Kind| kind.owns(&module, settings.method);
            let at = KINDS.iter().position(is_own).expect("every role belongs to a kind");
            let kind = &KINDS[at];
            // A weight that was saved too has been rewritten already, and takes plain LoRA.
            let is_rewritten =
                kind.rewrites_base() && sorted.whole.contains_key(&names::join(&path, "weight"));
            let plain = KINDS.iter().position(|kind| is_rewritten && kind.method == Method::Lora);
            let reader = &readers[plain.unwrap_or(at)];
            module.tensors.extend(shared.iter().filter(|it| kind.tensors.contains(&it.0)).cloned());
            emptied.extend(kinds::are_emptied(&module.tensors).then(|| path.to_string()));
            reading.add(kind, module, |module| read_site(module, site, kind, reader, &settings));
        }
    }
    let parsed = reading.finish(sorted.whole)?;
    settings.selection.emptied = emptied;
    Ok(Parsed { selection: settings.selection, ..parsed })
}

/// Takes out the tensors that PEFT keeps beside the model, for all modules of their kind. If there
/// is no such module they stay, and are refused as a module of their own.
fn take_shared(sorted: &mut Sorted) -> Tensors {
    let key = ("base_model".into(), 0);
    let Some(own) = sorted.factors.get(&key) else { return Tensors::new() };
    let kind = KINDS.iter().find(|kind| {
        own.iter().all(|(role, _)| kinds::SHARED.contains(role) && kind.tensors.contains(role))
    });
    let others = sorted.factors.iter().filter(|(other, _)| **other != key);
    let mut roles = others.flat_map(|(_, tensors)| tensors).map(|(role, _)| role);
    let is_used = kind.is_some_and(|kind| roles.any(|role| kind.tensors.contains(role)));
    is_used.then(|| sorted.factors.remove(&key)).flatten().unwrap_or_default()
}

/// Gemma 4's towers wrap each linear layer in a module that clips its values. Axolotl and Unsloth
/// match the config against that wrapper, and put the factors on the layer inside it.
fn is_in_selected_wrapper(module: &str, settings: &Settings) -> bool {
    let is_selected = |module| settings.selection.check(module).is_ok();
    names::leaf(module) == "linear" && !is_selected(module) && is_selected(names::parent(module))
}

fn read_site(
    module: &mut Module,
    site: Site,
    kind: &Kind,
    reader: &Reader,
    settings: &Settings,
) -> Result<Vec<Target>> {
    match site {
        Site::Parameter(name) if [Method::Lora, Method::Dora].contains(&kind.method) => {
            return Ok(vec![read_parameter(module, name, &settings.expert_layouts)?]);
        }
        Site::Stack => return Ok(vec![tinker::read_stack(module)?]),
        Site::Parameter(_) | Site::Renamed => {}
        _ if kind.is_add_on => {}
        _ => settings.selection.check(module.config_path)?,
    }
    let mut targets = reader(module)?;
    if site == Site::AttentionInput {
        targets.iter_mut().take(1).for_each(|it| it.parameter = "in_proj_weight".into());
    } else if site == Site::AttentionOutput && settings.doubles_attention_output {
        targets.iter_mut().for_each(|target| target.scale *= 2.0);
    }
    Ok(targets)
}

/// Factors from `target_parameters`. They are for a matrix in its stored orientation, or for a stack
/// of experts if their rank is a multiple of the config's.
fn read_parameter(module: &mut Module, parameter: &str, layouts: &ExpertLayouts) -> Result<Target> {
    let path = names::join(module.path, parameter);
    let [a, b] = module.take(["lora_A", "lora_B"])?;
    expect_shape(&a, a.shape.len() == 2, "[rank, in]")?;
    expect_shape(&b, b.shape.len() == 2, "[out, rank]")?;
    let pair = Pair::checked(Matrix::of(&b), Matrix::of(&a))?;
    let stated = module.scales.stated_rank(&path)?;
    let rank = stated.filter(|rank| pair.rank() % rank == 0).unwrap_or(pair.rank());
    let change = match pair.rank() / rank {
        1 => Change::Update(Arc::new(Lora(pair)), Frame::Stored),
        count => {
            let packing = layouts.packing(parameter, count, rank)?;
            Change::Experts(Experts { count, a: pair.a, b: pair.b, packing }.into())
        }
    };
    let target = Target::weight(module.path, change, module.scales.scale(&path, rank)?);
    Ok(Target { parameter: parameter.to_owned().into(), ..target })
}
