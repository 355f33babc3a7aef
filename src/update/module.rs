//! The tensors of one adapted module, while a kind of update reads them.

use std::sync::Arc;

use super::Update;
use super::target::{Frame, Target};
use crate::common::error::{Error, Result, bail, error};
use crate::io::header::Stored;

/// The name of an adapter's config, in every dialect that has one.
pub const CONFIG: &str = "adapter_config.json";

/// A module's tensors, each with its role, such as `lora_A`.
pub type Tensors = Vec<(&'static str, Arc<Stored>)>;

/// What the adapter's files say about the rank and the scale of each module.
pub trait Scales {
    /// The rank that the config gives a module or a parameter.
    fn stated_rank(&self, path: &str) -> Result<Option<usize>>;

    /// The scale of factors of this rank, which must be the rank that the config states.
    fn scale(&self, path: &str, rank: usize) -> Result<f64>;
}

/// One adapted module. Its reader takes each tensor that it uses, and any that remains is an error.
pub struct Module<'a> {
    pub path: &'a str,
    /// The path that the config's lists and patterns are matched against.
    pub config_path: &'a str,
    pub tensors: Tensors,
    pub scales: &'a dyn Scales,
}

impl Module<'_> {
    pub fn get(&self, role: &str) -> Option<&Stored> {
        self.tensors.iter().find(|(own, _)| *own == role).map(|(_, tensor)| &**tensor)
    }

    pub fn take_optional(&mut self, role: &str) -> Option<Arc<Stored>> {
        let at = self.tensors.iter().position(|(own, _)| *own == role)?;
        Some(self.tensors.swap_remove(at).1)
    }

    pub fn take<const N: usize>(&mut self, roles: [&str; N]) -> Result<[Arc<Stored>; N]> {
        if let Some(missing) = roles.iter().find(|role| self.get(role).is_none()) {
            let found = if self.tensors.is_empty() { "other factors".into() } else { self.keys() };
            let path = self.path;
            bail!(InvalidAdapter, "{path} has {found}, but no {missing}; save the adapter again");
        }
        Ok(roles.map(|role| self.take_optional(role).expect("checked above")))
    }

    /// The keys of the tensors that remain, for a message.
    pub fn keys(&self) -> String {
        let mut keys: Vec<_> = self.tensors.iter().map(|(_, tensor)| &*tensor.name).collect();
        keys.sort_unstable();
        keys.join(" and ")
    }

    /// An update of the module's weight, with the scale that belongs to its rank.
    pub fn scaled(&self, update: impl Update + 'static, frame: Frame) -> Result<Target> {
        let rank = match update.rank() {
            Some(rank) => Some(rank),
            None => self.scales.stated_rank(self.config_path)?,
        };
        let rank = rank.ok_or_else(|| {
            error!(
                InvalidAdapter,
                "the scale of {} depends on r, and {CONFIG} gives none", self.path
            )
        })?;
        Ok(Target::updating(self.path, update, frame, self.scales.scale(self.config_path, rank)?))
    }

    /// The same for a kind that has no scale. Its rank must still be the one that the config states.
    pub fn unscaled(&self, update: impl Update + 'static, frame: Frame) -> Result<Vec<Target>> {
        update.rank().map(|rank| self.scales.scale(self.config_path, rank)).transpose()?;
        Ok(vec![Target::updating(self.path, update, frame, 1.0)])
    }

    /// The error for a module whose tensors mean nothing without these fields of the config.
    pub fn needs(&self, fields: &str) -> Error {
        error!(
            InvalidAdapter,
            "the update of {} depends on {fields} in {CONFIG}; put the config that training saved beside the weights",
            self.path
        )
    }
}

pub fn wrong_shape(tensor: &Stored, expected: impl std::fmt::Display) -> Error {
    let (key, shape) = (&tensor.name, &tensor.shape);
    error!(
        InvalidAdapter,
        "{key} has the shape {shape:?}, and needs {expected}; save the adapter again"
    )
}

pub fn expect_shape(tensor: &Stored, fits: bool, expected: impl std::fmt::Display) -> Result<()> {
    if fits { Ok(()) } else { Err(wrong_shape(tensor, expected)) }
}
