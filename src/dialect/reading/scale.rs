//! A target's own scale, from the config and the file's header.

use std::fmt;

use super::settings::Settings;
use crate::common::error::{Result, ensure, error};
use crate::common::limits;
use crate::io::fields::finite;
use crate::io::header::Metadata;
use crate::update::module::{CONFIG, Scales};

/// Where an adapter's alpha, or its scale, came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScaleSource {
    /// `adapter_config.json`.
    Config,
    /// The header of the weights file.
    Header,
    /// Neither gives one. Alpha is then 8 if the adapter has a PEFT config, as it is in PEFT.
    /// Otherwise the scale is 1.
    Default,
    /// A tensor beside each module's factors, as kohya's scripts save it.
    Tensors,
}

impl fmt::Display for ScaleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Config => "the config",
            Self::Header => "the file's header",
            Self::Default => "the default",
            Self::Tensors => "the alpha of each module",
        })
    }
}

pub struct Scaling<'a> {
    settings: &'a Settings,
    /// The alpha in the header of the weights file. PEFT and mlx-lm write none, but other tools do.
    header_alpha: Option<f64>,
}

impl<'a> Scaling<'a> {
    pub fn new(settings: &'a Settings, metadata: &Metadata) -> Result<Self> {
        let mut header_alpha = None;
        for (key, text) in
            ["alpha", "lora_alpha"].iter().filter_map(|key| metadata.get_key_value(*key))
        {
            let alpha = text.trim().parse().map_err(|_| {
                error!(
                    InvalidAdapter,
                    "{key} in the file's header is {text:?}, and must be a number"
                )
            })?;
            let alpha = finite(&format!("{key} in the file's header"), alpha)?;
            let stated = settings
                .alpha
                .default
                .map(|alpha| (alpha, format!("{} in {CONFIG}", settings.alpha_field)));
            if let Some((other, place)) =
                stated.or(header_alpha.map(|alpha| (alpha, "its alpha".into())))
            {
                ensure!(
                    agree(alpha, other),
                    InvalidAdapter,
                    "{key} in the file's header is {alpha}, but {place} is {other}; correct the one that training did not use"
                );
            }
            header_alpha = Some(alpha);
        }
        Ok(Self { settings, header_alpha })
    }

    pub fn source(&self) -> ScaleSource {
        if self.settings.scale.default.or(self.settings.alpha.default).is_some() {
            ScaleSource::Config
        } else if self.header_alpha.is_some() {
            ScaleSource::Header
        } else {
            ScaleSource::Default
        }
    }
}

impl Scales for Scaling<'_> {
    fn stated_rank(&self, path: &str) -> Result<Option<usize>> {
        Ok(self.settings.rank.get(path)?.map(|(rank, _)| rank))
    }

    fn scale(&self, path: &str, rank: usize) -> Result<f64> {
        let settings = self.settings;
        ensure!(
            rank <= limits::RANK,
            Limit,
            "{path} has rank {rank}, past the limit of {}",
            limits::RANK
        );
        if let Some((stated, field)) =
            settings.rank.get(path)?.filter(|(stated, _)| *stated != rank)
        {
            let field = field.unwrap_or(settings.rank_field);
            let error = error!(
                InvalidAdapter,
                "the factors of {path} have rank {rank}, but {field} in {CONFIG} is {stated}; use the config that was saved with these weights"
            );
            return Err(error.about(path));
        }
        let divisor = if settings.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        let alpha = settings.alpha.get(path)?.map(|(alpha, _)| alpha).or(self.header_alpha);
        let Some((scale, field)) = settings.scale.get(path)? else {
            return Ok(alpha.or(settings.default_alpha).map_or(1.0, |alpha| alpha / divisor));
        };
        if let Some(alpha) = alpha {
            ensure!(
                agree(scale, alpha / divisor),
                InvalidAdapter,
                "alpha in the file's header is {alpha}, a scale of {} at rank {rank}, but {} in {CONFIG} is {scale}; correct the one that training did not use",
                alpha / divisor,
                field.unwrap_or(settings.scale_field)
            );
        }
        Ok(scale)
    }
}

/// Whether two numbers are equal, allowing for one of them having been rounded to f32.
pub fn agree(one: f64, other: f64) -> bool {
    (one - other).abs() <= 1e-6 * one.abs().max(other.abs())
}
