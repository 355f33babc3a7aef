//! A target's own scale, from the config and the file's header.

use super::ScaleSource;
use super::settings::{FILE, Settings, finite};
use crate::error::{Result, ensure, error};
use crate::format::header::Metadata;
use crate::limits;

pub struct Scaling<'a> {
    settings: &'a Settings,
    /// Neither tool writes this, but others do.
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
                .map(|alpha| (alpha, format!("{} in {FILE}", settings.alpha_field)));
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
        if self.settings.scale.or(self.settings.alpha.default).is_some() {
            ScaleSource::Config
        } else if self.header_alpha.is_some() {
            ScaleSource::Header
        } else {
            ScaleSource::Default
        }
    }

    /// The rank that the config gives a module or parameter.
    pub fn stated_rank(&self, path: &str) -> Result<Option<usize>> {
        Ok(self.settings.rank.get(path)?.map(|(rank, _)| rank))
    }

    /// The scale of factors of this rank, which must be the rank that the config states.
    pub fn scale(&self, path: &str, rank: usize) -> Result<f64> {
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
                "the factors of {path} have rank {rank}, but {field} in {FILE} is {stated}; use the config that was saved with these weights"
            );
            return Err(error.about(path));
        }
        let divisor = if settings.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        let alpha = settings.alpha.get(path)?.map(|(alpha, _)| alpha).or(self.header_alpha);
        let from_alpha = alpha.map(|alpha| alpha / divisor);
        if let (Some(scale), Some(alpha), Some(from_alpha)) = (settings.scale, alpha, from_alpha) {
            ensure!(
                agree(scale, from_alpha),
                InvalidAdapter,
                "alpha in the file's header is {alpha}, a scale of {from_alpha} at rank {rank}, but lora_parameters.scale in {FILE} is {scale}; correct the one that training did not use"
            );
        }
        Ok(settings.scale.or(from_alpha).unwrap_or(1.0))
    }
}

/// Equal but for having been printed as an f32.
fn agree(one: f64, other: f64) -> bool {
    (one - other).abs() <= 1e-6 * one.abs().max(other.abs())
}
