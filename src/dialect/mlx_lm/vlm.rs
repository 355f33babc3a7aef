//! The older files of mlx-vlm, whose factors are named `A` and `B`.
//!
//! The factors are laid out as mlx-lm's are. But the config states only `alpha`, which was the scale
//! itself up to mlx-vlm 0.4.4, and is divided by the rank from 0.5. No file records the version.

use std::sync::Arc;

use crate::common::error::{Error, error};
use crate::dialect::reading::keys::Roles;
use crate::io::header::Stored;
use crate::update::module::CONFIG;

pub const FACTORS: [&str; 2] = ["A", "B"];

pub const ROLES: Roles =
    Roles { find: |part| FACTORS.into_iter().find(|role| *role == part), dependent: None };

/// Whether the tensors include such factors, and none under mlx-lm's names.
pub fn are_own(tensors: &[Arc<Stored>]) -> bool {
    let has = |end: &str| tensors.iter().any(|tensor| tensor.name.ends_with(end));
    has(".A") && has(".B") && !tensors.iter().any(|tensor| tensor.name.contains(".lora_"))
}

/// The error for such factors when the config has no `scale`.
pub fn ambiguous_scale(alpha: Option<f64>, rank: usize) -> Error {
    let [older, newer] = match alpha {
        Some(alpha) => [alpha.to_string(), (alpha / rank as f64).to_string()],
        None => ["alpha".into(), format!("alpha / {rank}")],
    };
    let error = error!(
        InvalidAdapter,
        r#"factors named A and B are mlx-vlm's, and their scale is ambiguous: it is {older} if mlx-vlm 0.4.4 or older trained them, and {newer} if a newer one did. Add the right one to {CONFIG} as the field "scale""#
    );
    error.about("scale")
}
