//! Turns the difference between a fine-tuned model and its base into an adapter for PEFT.

mod choice;
mod difference;
mod pairing;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::save::kept::{self, Approximation};
use super::save::reduce::Reduction;
use super::save::spill::Spill;
use super::save::{self, ADAPTER, SaveReport};
use crate::adapter::info::AdapterInfo;
use crate::adapter::{self, Member, ReadOptions};
use crate::catalog::comparison::{LABELS, differences};
use crate::catalog::config;
use crate::common::error::{ErrorKind, Result};
use crate::common::options::model_for_saving;
use crate::common::threads;
use crate::common::words::listed;
use crate::container::output::SideFiles;
use crate::container::{Checkpoint, damage};
use crate::dialect::Dialect;
use crate::dialect::writing::{Extraction, Factors, Gathered, Layer, Whole};
use crate::exec::{Meter, RunOptions};
use crate::family::architecture::Architecture;
use crate::family::{conv1d, experts, roles};
use crate::io::staging::{Destination, Rule, Staging};
use crate::linalg::{LowRank, Rank};
use crate::plan::place::layout::{Layout, LayoutGuard};
use crate::plan::{self, planner};
use crate::update::factor::sum::Summand;
use choice::Choice;
use difference::Difference;
use pairing::Parameter;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub overwrite: bool,
    pub threads: Option<usize>,
    /// The name and the revision under which the adapter declares its base.
    pub declared: Option<(String, Option<String>)>,
    pub run: RunOptions,
}

pub fn extract(
    base: &Checkpoint,
    tuned: &Checkpoint,
    rank: Rank,
    folder: &Path,
    options: &Options,
) -> Result<SaveReport> {
    Reduction { rank: Some(rank), threads: options.threads, ..Reduction::default() }.check()?;
    let (parameters, lacking) = pairing::pair(base, tuned)?;
    let settings = changed_settings(base, tuned)?;
    let side = side_files(tuned, !settings.is_empty())?;
    let files = side.files.keys().cloned().collect();
    let destination =
        Destination::new(folder, Rule { kind: ADAPTER, files, overwrite: options.overwrite })?;
    let weights = base.inputs.iter().chain(&tuned.inputs).map(PathBuf::as_path);
    weights.chain(side.sources()).try_for_each(|path| destination.check_spares(path))?;
    destination.check_is_free()?;

    let (threads, run) = (threads::count(options.threads), &options.run);
    let is_changed = threads::filter_map(threads, parameters.iter(), |it| {
        it.base.map_or(Ok(true), |base| difference::is_changed(base, it.tuned, run)).map(Some)
    })?;
    let choice = choice::choose(&parameters, &is_changed, tuned.catalog())?;
    let mut gathered = with_whole_tensors(&choice, tuned)?;
    let declared = options.declared.clone().unwrap_or((base.path().display().to_string(), None));
    (gathered.base_model, gathered.base_revision) = (Some(declared.0), declared.1);
    gathered.has_conv1d = LayoutGuard::of(base.catalog()).layout() == Layout::Conv1d;

    let staging = Staging::begin(&destination)?;
    let approximations = decompose(&choice, rank, &staging, options, &mut gathered)?;
    gathered.has_own_ranks = matches!(rank, Rank::Energy(_));
    gathered.choose_scale(Dialect::Peft);
    gathered.warnings.extend(kept::warn_of_little(&approximations, "use the tuned model as it is"));
    gathered.warnings.extend(warn_of_loading(&choice, tuned, &settings));
    let written = save::write(&gathered, approximations, Dialect::Peft, &side, &staging, run)?;

    let of_fusion = check_fuses(staging.folder(), base, folder)?;
    run.proceed()?;
    let leftovers = staging.publish()?.finish();
    let warnings = [
        &base.warnings[..],
        &tuned.warnings,
        lacking.as_slice(),
        written.warnings.marked(),
        &of_fusion,
        &leftovers,
    ];
    Ok(SaveReport { warnings: warnings.concat().into(), ..written })
}

/// The fields of the config that training changed.
fn changed_settings(base: &Checkpoint, tuned: &Checkpoint) -> Result<Vec<String>> {
    let configs = tuned.catalog().config.fields()?.zip(base.catalog().config.fields()?);
    // A field that the base lacks is most likely a default that a newer version writes out.
    let changed = configs.into_iter().flat_map(|(new, old)| differences(new, old)).filter(|it| {
        let is_stated = !it.found.is_null() || it.is_trainable() || LABELS.contains(&&*it.field);
        is_stated && !["architectures", "tie_word_embeddings", "vocab_size"].contains(&&*it.field)
    });
    Ok(changed.map(|it| it.path()).collect())
}

/// The tuned model's tokenizer and other files that loaders read. Its config is among them only if
/// training changed that, since transformers takes a folder with a config for a whole model.
fn side_files(tuned: &Checkpoint, is_config_changed: bool) -> Result<SideFiles> {
    let Some(root) = tuned.catalog().folder.as_deref() else { return Ok(SideFiles::default()) };
    let mut side = SideFiles::loaded_from(root);
    if is_config_changed {
        side.take(Path::new(config::FILE), &root.join(config::FILE));
    }
    side.sources().try_for_each(|path| damage::check(path, ErrorKind::InvalidCheckpoint))?;
    Ok(side)
}

fn with_whole_tensors(choice: &Choice, tuned: &Checkpoint) -> Result<Gathered> {
    let config = &tuned.catalog().config;
    let class = Architecture::of(config).map(|model| model.whole().class_name);
    let mut gathered = Gathered {
        extraction: Some(Extraction {
            class: class.filter(|class| config.names_class(class)),
            modules: choice.modules.iter().map(|module| module.to_string()).collect(),
        }),
        warnings: choice.warnings.clone(),
        ..Gathered::default()
    };
    for (all, is_in_place) in [(&choice.in_place, true), (&choice.copied, false)] {
        for Parameter { name, tuned, .. } in all {
            difference::check_is_finite(tuned)?;
            gathered
                .whole
                .insert(name.clone(), Whole { tensor: Arc::new((*tuned).clone()), is_in_place });
        }
    }
    Ok(gathered)
}

/// Adds the factors of each chosen matrix to `gathered`.
fn decompose(
    choice: &Choice,
    rank: Rank,
    staging: &Staging,
    options: &Options,
    gathered: &mut Gathered,
) -> Result<Vec<Approximation>> {
    let bytes = |names: &&Vec<&Parameter>| names[0].tuned.part().bytes();
    // With the largest first, no thread is left with one of them at the end.
    let mut matrices: Vec<_> = choice.factored.iter().collect();
    matrices.sort_by_key(|names| Reverse(bytes(names)));
    let meter = Meter::new(options.run.progress.as_deref(), matrices.iter().map(bytes).sum());
    let spill = Spill::beside(staging)?;
    let all = threads::filter_map(threads::count(options.threads), matrices.iter(), |names| {
        let Parameter { tuned, base, .. } = names[0];
        let mut difference = Difference::new(
            base.expect("only the base's tensors take factors"),
            tuned,
            &options.run,
        )?;
        let cut = LowRank::of_rows(&mut difference, rank).map_err(|it| it.about(&tuned.name))?;
        meter.add(bytes(names));
        spill.put(cut).map(Some)
    })?;

    let (input, mut approximations) = (spill.finish()?, Vec::new());
    for (names, spilled) in matrices.into_iter().zip(all) {
        for parameter in names {
            let (module, stored) = (parameter.module(), spilled.pair(&parameter.name, &input));
            let (layer, pair) = if roles::is_token_embedding(module) {
                (Layer::Embedding, stored.t())
            } else if gathered.has_conv1d && conv1d::is_projection(&parameter.name) {
                (Layer::Linear, stored.t())
            } else {
                (Layer::Linear, stored)
            };
            let sums = vec![vec![Summand { pair, scale: 1.0 }]];
            gathered.factors.insert(module.into(), Factors { layer, sums, magnitudes: None });
            approximations.push(Approximation::of(module, std::slice::from_ref(&spilled)));
        }
    }
    approximations.sort_by(|one, other| one.module().cmp(other.module()));
    Ok(approximations)
}

/// What has to be minded when PEFT itself uses the adapter.
fn warn_of_loading(choice: &Choice, tuned: &Checkpoint, settings: &[String]) -> Vec<String> {
    let (path, model_type) = (tuned.path(), tuned.catalog().model_type().unwrap_or_default());
    if path.join(config::PIPELINE_FILE).exists() || (path.is_file() && model_type.is_empty()) {
        return vec![format!(
            "{} is a pipeline or a single file, and PEFT loads neither; merge the adapter with lorafuse, or for an image model convert it for kohya or diffusers with {}",
            path.display(),
            model_for_saving()
        )];
    }
    let settings = (!settings.is_empty()).then(|| format!(
        "the tuned model's config differs from the base's in {}, and PEFT reads no such setting from an adapter; load the base with the tuned model's config",
        listed(settings)
    ));
    let mut tables = choice.copied.iter().filter(|it| roles::is_token_embedding(it.module()));
    let resized = tables.find(|it| it.base.is_some_and(|base| base.shape != it.tuned.shape));
    let resized = resized.and_then(|it| Some((&it.name, it.tuned.shape.first()?)));
    let resized = resized.map(|(name, tokens)| format!(
        "{name} has {tokens} tokens, so call resize_token_embeddings({tokens}) on the base before PEFT loads the adapter"
    ));
    let tied = choice.factored.iter().find(|names| names.len() > 1).map(|names| format!(
        "{} and {} are tied and have the same factors, which PEFT's merge_and_unload would add twice; run the adapter unmerged, or merge it with lorafuse",
        names[0].module(),
        names[1].module()
    ));
    let has_experts = choice.factored.iter().any(|names| names[0].is_stacked);
    let are_lost = (has_experts && !experts::are_stacked_by_peft(model_type))
        || choice.copied.iter().any(|it| it.is_stacked);
    let experts = are_lost.then(|| format!(
        "each expert is saved by itself, which PEFT passes over in a {model_type} model, where transformers stacks the experts; merge the adapter with lorafuse"
    ));
    resized.into_iter().chain(tied).chain(experts).chain(settings).collect()
}

/// Plans a fusion of the adapter into the base, so that no adapter is published that does not fit.
/// Gives that plan's warnings, as they will be for the folder `output`.
fn check_fuses(folder: &Path, base: &Checkpoint, output: &Path) -> Result<Vec<String>> {
    let plan = adapter::open(folder, &ReadOptions::new()).and_then(|contents| {
        let members = vec![Member { contents: Arc::new(contents), weight: 1.0 }];
        let infos = vec![AdapterInfo::of(&members)];
        planner::plan(&plan::options::Options::default(), members, infos, base.catalog())
    });
    let plan =
        plan.map_err(|error| error.within("the extracted adapter would not fit the base"))?;
    let [hidden, shown] = [folder, output].map(|path| path.display().to_string());
    Ok(plan.report.warnings.marked().iter().map(|it| it.replace(&hidden, &shown)).collect())
}
