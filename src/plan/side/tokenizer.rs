//! A tokenizer or chat template that was saved beside an adapter is the one that it was trained
//! with. So it wins over the base's, and nothing of the base's may be left to shadow it.

use std::path::Path;
use std::sync::Arc;

use super::choice::choose;
use crate::adapter::Member;
use crate::common::error::{Error, ErrorKind, Problems, Result, ensure, error};
use crate::common::options;
use crate::container::damage;
use crate::container::files::{TokenizerPart as Part, tokenizer_part};
use crate::container::output::SideFiles;
use crate::container::tokenizer::{CONFIG, ENCODING, TEMPLATE_FIELD, Tokenizer};
use crate::io::folder;
use crate::io::input::have_same_bytes;

/// The tokenizers that a result could get: the adapters', or the one that the user gave.
#[derive(Clone)]
pub struct Candidates {
    all: Vec<Arc<Tokenizer>>,
    /// The kind of the error if one is damaged.
    kind: ErrorKind,
}

/// Where a result's tokenizer comes from. `None` stands for the base.
#[derive(Clone, Default)]
pub struct Choice {
    own: Option<Arc<Tokenizer>>,
    /// The same, with any files of the base's that it needs to be whole.
    pub whole: Option<Arc<Tokenizer>>,
    pub template: Option<Arc<Tokenizer>>,
}

impl Candidates {
    pub fn of(members: &[Member], given: Option<&Path>) -> Result<Self> {
        let Some(path) = given else {
            let beside = members.iter().filter_map(|member| member.contents.beside.as_ref());
            let all = beside.map(|beside| beside.tokenizer.clone()).collect();
            return Ok(Self { all, kind: ErrorKind::InvalidAdapter });
        };
        let tokenizer = Tokenizer::in_folder(&folder::split(path)?.0);
        let name = Path::new(path.file_name().unwrap_or_default());
        let is_part = path.is_dir() || tokenizer_part(name).is_some();
        ensure!(
            is_part && !tokenizer.files.is_empty(),
            InvalidArgument,
            "{} is not a tokenizer; give {} a folder with tokenizer.json or {CONFIG} in it",
            path.display(),
            options::tokenizer()
        );
        Ok(Self { all: vec![Arc::new(tokenizer)], kind: ErrorKind::InvalidArgument })
    }

    /// Reads every file, and refuses those that are damaged.
    fn check(&self) -> Result<()> {
        let mut problems = Problems::default();
        for path in self.all.iter().flat_map(|tokenizer| tokenizer.files.values()) {
            problems.keep(damage::check(path, self.kind));
        }
        problems.finish()
    }

    /// Chooses the vocabulary and the chat template apart, as two adapters may each change one.
    pub fn choose(&self, base: &Tokenizer) -> Result<Choice> {
        self.check()?;
        let encoders = self.all.iter().filter(|own| own.has(&ENCODING));
        let encoders: Vec<_> = encoders
            .map(|own| (own.clone(), own.completed_by(base).map_or_else(|| own.clone(), Arc::new)))
            .collect();
        let encoder = choose(
            &encoders,
            |it| it.1.encodes_like(base),
            |one, other| one.1.encodes_like(&other.1),
        )
        .map_err(|pair| conflict("tokenizers", pair.map(|(own, _)| own)))?;

        let templates: Vec<_> = self.all.iter().filter(|own| own.has_template()).cloned().collect();
        let are_same = |one: &Tokenizer, other: &Tokenizer| one.templates() == other.templates();
        let template =
            choose(&templates, |it| are_same(it, base), |one, other| are_same(one, other))
                .map_err(|pair| conflict("chat templates", pair))?;
        let (own, whole) = encoder.cloned().unzip();
        Ok(Choice { own, whole, template: template.cloned() })
    }
}

fn conflict(what: &str, [one, other]: [&Arc<Tokenizer>; 2]) -> Error {
    let differs = |(name, path): &(&std::path::PathBuf, &std::path::PathBuf)| {
        !other.files.get(*name).is_some_and(|theirs| have_same_bytes(path, theirs))
    };
    let files = one.files.iter().filter(differs).map(|(name, _)| name.display().to_string());
    let files: Vec<_> = files.collect();
    let files = if files.is_empty() { String::new() } else { format!(" ({})", files.join(", ")) };
    error!(
        Mismatch,
        "the {what} of {} and {} differ{files}, and the result can have only one; pass {} with the folder whose tokenizer it should have",
        one.folder.display(),
        other.folder.display(),
        options::tokenizer()
    )
}

impl Choice {
    /// Puts the chosen files in the place of those of `base`, which are in `side`.
    pub fn apply(&self, base: &Tokenizer, side: &mut SideFiles) {
        let encoding = self.own.iter().flat_map(|own| own.parts(&ENCODING));
        let templates = self.template.iter().flat_map(|own| own.parts(&[Part::Template]));
        let taken: Vec<_> = encoding.chain(templates).collect();
        taken.iter().for_each(|(relative, path)| side.take(relative, path));

        let differs = |side: &SideFiles, part| {
            side.from_adapter.keys().any(|relative| tokenizer_part(relative) == Some(part))
        };
        for relative in base.files.keys().filter(|it| !taken.iter().any(|(own, _)| own == it)) {
            let is_stale = match tokenizer_part(relative) {
                Some(Part::Vocabulary | Part::AddedTokens) => {
                    differs(side, Part::Vocabulary)
                        && self.whole.as_ref().is_some_and(|own| !own.has_same_vocabulary(base))
                }
                Some(Part::SpecialTokens) => differs(side, Part::Config),
                Some(Part::Template) => self.template.is_some(),
                Some(Part::Config) | None => false,
            };
            if is_stale {
                side.leave_out(relative);
            }
        }
        self.settle_template_field(base, side);
    }

    /// Some tools read only the config's field, so it must hold the chosen template or nothing.
    fn settle_template_field(&self, base: &Tokenizer, side: &mut SideFiles) {
        let own = self.own.as_deref().filter(|own| own.has(&[Part::Config]));
        let wanted = self.template.as_deref().unwrap_or(base).template_field();
        if own.unwrap_or(base).template_field() == wanted {
            return;
        }
        let mut config = side.object(Path::new(CONFIG)).unwrap_or_default();
        match wanted {
            Some(template) => config.insert(TEMPLATE_FIELD.into(), template),
            None => config.shift_remove(TEMPLATE_FIELD),
        };
        side.rewrite(Path::new(CONFIG), &config);
    }
}
