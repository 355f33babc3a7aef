//! The dialects of adapter: each tool's way of naming tensors and of stating a scale.
//!
//! Each dialect is one folder here, which fills in a [`Spec`]. `reading` and `writing` hold what they
//! share. Code elsewhere asks for a dialect's [`Conventions`], and never for which dialect it is.

pub mod diffusion;
pub mod gguf;
mod mlx_lm;
mod peft;
pub mod reading;
pub mod writing;

use std::fmt;
use std::sync::Arc;

use crate::common::error::{Error, Result, error};
use crate::family::Framework;
use crate::io::fields::Fields;
use crate::io::header::{Metadata, Stored};
use crate::io::json::Object;
use crate::update::target::Target;
use reading::Parsed;
use reading::settings::Settings;
use writing::{Files, Gathered};

/// The tool whose file format an adapter is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dialect {
    /// Hugging Face's PEFT.
    Peft,
    /// mlx-lm.
    #[serde(rename = "mlx")]
    MlxLm,
    /// llama.cpp, whose adapters are one GGUF file.
    Gguf,
    /// diffusers, for image and video models.
    Diffusers,
    /// kohya's scripts, and the trainers that spell keys as they do, such as OneTrainer and LyCORIS.
    Kohya,
    /// ComfyUI and ai-toolkit. It is read and not written.
    #[serde(rename = "comfyui")]
    ComfyUi,
}

impl Dialect {
    /// Those whose adapters are folders, and are told apart by their files, keys and configs.
    pub(crate) const ALL: [Self; 3] = [Self::Peft, Self::MlxLm, Self::Diffusers];

    pub(crate) fn spec(self) -> &'static Spec {
        match self {
            Self::Peft => &peft::SPEC,
            Self::MlxLm => &mlx_lm::SPEC,
            Self::Gguf => &gguf::SPEC,
            Self::Diffusers => &diffusion::DIFFUSERS,
            Self::Kohya => &diffusion::KOHYA,
            Self::ComfyUi => &diffusion::COMFY_UI,
        }
    }

    pub(crate) fn conventions(self) -> &'static Conventions {
        &self.spec().conventions
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.spec().name)
    }
}

/// All that a dialect supplies.
pub struct Spec {
    name: &'static str,
    /// The name of its weights file.
    pub weights_file: &'static str,
    /// The name that older versions gave that file.
    pub older_file: Option<OlderFile>,
    conventions: Conventions,
    /// Whether a key names a factor in this dialect's way.
    owns_key: fn(&str) -> bool,
    /// Whether the factors have names that this dialect once used. Those names are too plain to
    /// prove anything, so this is asked only if neither the keys nor the config show a dialect.
    owns_older_keys: fn(&[Arc<Stored>]) -> bool,
    /// Whether a config has this dialect's fields.
    owns_config: fn(&Object) -> bool,
    parse_config: fn(&mut Fields) -> Result<Settings>,
    read: fn(&[Arc<Stored>], &Metadata, Settings) -> Result<Parsed>,
    /// `None` if its files follow the base, so that they are written from a plan.
    pub write: Option<for<'a> fn(&'a Gathered) -> Files<'a>>,
}

impl Spec {
    /// Whether its weights file has this name, or once had it.
    pub fn has_file(&self, name: &str) -> bool {
        name == self.weights_file || self.older_file.as_ref().is_some_and(|it| name == it.name)
    }
}

pub struct OlderFile {
    pub name: &'static str,
    /// Why it cannot be read and what to do, or `None` if it can.
    pub refusal: Option<&'static str>,
}

/// What a dialect's tool does that its files do not say.
pub struct Conventions {
    /// The library whose model classes the tool adapts. It decides the modules' names in memory.
    pub framework: Framework,
    /// Whether its paths begin with a component of an image or video model.
    pub names_components: bool,
    /// Whether the adapter was trained on a conversion to MLX, which changes some tensors and stacks
    /// the experts, and not on the tensors that the model was released with.
    pub names_converted_tensors: bool,
    /// Whether an update of a tied embedding reaches the head too, because one module computes both.
    pub shares_tied_table: bool,
    /// Whether the format says how factors go into a Conv1D weight, which is stored transposed.
    pub defines_conv1d_merge: bool,
    /// Whether each type of model has one class, so that a module has the same name in every adapter.
    pub has_one_class_per_model: bool,
    /// Whether a saved config states its scale as a whole-number alpha over the rank.
    pub states_whole_alpha: bool,
    /// Whether [`Spec::write`] can write factors for a stack of experts.
    pub writes_expert_stacks: bool,
    /// Whether it can write whole tensors beside the factors.
    pub writes_whole_tensors: bool,
}

/// The dialects that the tensors' names show.
fn by_keys(tensors: &[Arc<Stored>]) -> impl Iterator<Item = Dialect> {
    Dialect::ALL.into_iter().filter(|dialect| keys_of(*dialect, tensors).next().is_some())
}

fn keys_of(dialect: Dialect, tensors: &[Arc<Stored>]) -> impl Iterator<Item = &str> {
    tensors.iter().map(|tensor| &*tensor.name).filter(move |key| (dialect.spec().owns_key)(key))
}

/// The error for a file that has factors of two dialects. It names a key of the second, and the
/// key of the first that is most like it, so that a module with one factor of each is shown.
fn mixed(tensors: &[Arc<Stored>], [one, other]: [Dialect; 2]) -> Error {
    let other_key = keys_of(other, tensors).next().unwrap_or_default();
    let shared =
        |key: &&str| key.bytes().zip(other_key.bytes()).take_while(|(a, b)| a == b).count();
    let key = keys_of(one, tensors).max_by_key(shared).unwrap_or_default();
    error!(
        InvalidAdapter,
        "{key} and {other_key} mix {one}'s and {other}'s forms, whose factors are laid out differently; save the adapter again with one tool"
    )
}

/// The dialect to assume if neither the keys nor the config show one.
fn by_default(tensors: &[Arc<Stored>]) -> Dialect {
    let older = Dialect::ALL.into_iter().find(|dialect| (dialect.spec().owns_older_keys)(tensors));
    older.unwrap_or(Dialect::Peft)
}

/// Whether any of these tensors is named as a factor is.
pub fn has_factors(tensors: &[Arc<Stored>]) -> bool {
    by_keys(tensors).next().is_some()
}

/// Whether the tensors of a file without a config are an adapter's, in any dialect.
pub fn is_adapter(tensors: &[Arc<Stored>]) -> bool {
    has_factors(tensors) || diffusion::recognise(tensors, &Metadata::new(), false).is_some()
}

/// Reads a second file of an adapter. Trainers fill it from the parameters of PEFT's model.
pub fn read_trained(tensors: &[Arc<Stored>]) -> Result<Vec<Target>> {
    if has_factors(tensors) {
        let message = "it holds factors, and only whole tensors are read from a second file; move them into the adapter's own file";
        return Err(crate::common::error::error!(InvalidAdapter, "{message}"));
    }
    let whole = reading::keys::sort(tensors, &peft::ROLES)?.whole;
    Ok(whole.into_iter().map(|(path, saved)| reading::whole::trained(&path, saved)).collect())
}

/// Reads a config as the dialect of the tensors, or else as the dialect whose fields it has.
pub fn parse_config(tensors: &[Arc<Stored>], config: Object) -> Result<Settings> {
    let mut candidates = by_keys(tensors).chain(Dialect::ALL);
    let dialect = candidates.find(|dialect| (dialect.spec().owns_config)(&config));
    let dialect = dialect.unwrap_or_else(|| by_default(tensors));
    let mut fields = Fields::new(config, "");
    let settings = (dialect.spec().parse_config)(&mut fields)?;
    fields.problems.finish().map(|()| Settings { dialect: Some(dialect), ..settings })
}

/// Turns an adapter's tensors into targets, and checks them against its config.
pub fn read(
    tensors: &[Arc<Stored>],
    metadata: &Metadata,
    settings: Settings,
) -> Result<(Dialect, Parsed)> {
    if let Some(dialect) = diffusion::recognise(tensors, metadata, settings.dialect.is_some()) {
        return Ok((dialect, (dialect.spec().read)(tensors, metadata, settings)?));
    }
    let dialect = match by_keys(tensors).collect::<Vec<_>>()[..] {
        _ if settings.hints.converted_to.is_some() => Dialect::Gguf,
        [] => settings.dialect.unwrap_or_else(|| by_default(tensors)),
        [only] => only,
        [one, other, ..] => return Err(mixed(tensors, [one, other])),
    };
    Ok((dialect, (dialect.spec().read)(tensors, metadata, settings)?))
}
