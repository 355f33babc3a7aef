//! The name of a repository on the hub.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubId {
    pub name: String,
    pub revision: Option<String>,
    /// The path or the tag of one GGUF file in it.
    pub file: Option<String>,
}

impl HubId {
    #[cfg(feature = "hub-client")]
    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// Reads `[ORG/]NAME[@REVISION][:FILE]`. The parts become folder names in the cache.
    pub fn parse(text: &str) -> Option<Self> {
        let (text, file) =
            text.split_once(':').map_or((text, None), |(text, file)| (text, Some(file)));
        let (name, revision) =
            text.split_once('@').map_or((text, None), |(name, revision)| (name, Some(revision)));
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-+".contains(c))
        };
        let is_valid = name.split('/').count() <= 2
            && name.split('/').chain(revision.unwrap_or("main").split('/')).all(is_part)
            && file.is_none_or(|file| file.split('/').all(is_part));
        let [revision, file] = [revision, file].map(|part| part.map(String::from));
        is_valid.then(|| Self { name: name.into(), revision, file })
    }
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        self.file.iter().try_for_each(|file| write!(f, ":{file}"))
    }
}
