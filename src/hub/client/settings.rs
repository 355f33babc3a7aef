//! The environment variables of the hub, read as Python's client reads them.

use std::ffi::OsString;
use std::fs;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const NO_IMPLICIT_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const TIMEOUT_SECONDS: RangeInclusive<f64> = 1e-3..=1e7;

pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub xet_cache: PathBuf,
    pub uses_xet: bool,
    /// The variable that forbids the network, if one does.
    pub offline: Option<&'static str>,
    /// How long a request may bring nothing.
    pub timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// A write sends the token even if reads are to go without it.
    pub fn for_writing() -> Self {
        Self::from_variables(|name| std::env::var_os(name).filter(|_| name != NO_IMPLICIT_TOKEN))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        // An empty variable counts as unset.
        let value = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| Some(value(name)?.to_string_lossy().trim().to_owned());
        let is_on = |name: &str| {
            text(name).is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()))
        };
        // A `.env` file or a Dockerfile leaves `~` and `$NAME` as they were written.
        let user = std::env::home_dir().unwrap_or_else(std::env::temp_dir);
        let path = |name: &str| {
            let path = PathBuf::from(value(name)?);
            Some(
                shellexpand::path::full_with_context_no_errors(&path, || Some(&user), &lookup)
                    .into(),
            )
        };

        let home: PathBuf = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache")).join("huggingface")
        });
        let stored_token = || {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
            Some(fs::read_to_string(file).ok()?.trim().to_owned())
        };
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let token = token.or_else(stored_token).filter(|token| !token.is_empty());
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
        let timeout = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse().ok());
        let timeout =
            timeout.filter(|it| TIMEOUT_SECONDS.contains(it)).map(Duration::from_secs_f64);
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            token: token.filter(|_| !is_on(NO_IMPLICIT_TOKEN)),
            cache: cache.unwrap_or_else(|| home.join("hub")),
            xet_cache: path("HF_XET_CACHE").unwrap_or_else(|| home.join("xet")),
            uses_xet: !is_on("HF_HUB_DISABLE_XET"),
            offline: offline.into_iter().find(|it| value(it).is_some()).filter(|it| is_on(it)),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_endpoint_is_the_usual_hub() {
        assert_eq!(Settings::from_variables(|_| Some("".into())).endpoint, DEFAULT_ENDPOINT);
    }
}
