//! A config can say that two stored ends are tied when they are not. Only their values show it.

use super::Base;
use crate::Plan;
use crate::error::{Result, ensure, zeros};
use crate::plan::tying::FLAG;

const PIECE: usize = 1 << 20;

impl Plan {
    /// Confirms that ends which the plan treats as one tensor are equal, if the base has both.
    pub(crate) fn check_twins(&self, base: &dyn Base) -> Result<()> {
        let Some([embedding, head]) = &self.twins else { return Ok(()) };
        let end = |name| Some((self.base.describe(name).ok()?, base.origin(name).ok()?));
        let Some(((form, one), (other_form, other))) = end(embedding).zip(end(head)) else {
            return Ok(());
        };
        let (len, mut is_equal) = (form.0.bytes_for(form.1).unwrap_or(0), form == other_form);
        let (mut ours, mut theirs, mut at) = (zeros(PIECE)?, zeros(PIECE)?, 0);
        while is_equal && at < len {
            let count = PIECE.min(len - at);
            one.read_at(at as u64, &mut ours[..count])?;
            other.read_at(at as u64, &mut theirs[..count])?;
            (is_equal, at) = (ours[..count] == theirs[..count], at + count);
        }
        ensure!(
            is_equal,
            InvalidCheckpoint,
            "the base's config ties {head} to {embedding}, but the two differ, and loaders disagree on which counts; set {FLAG} to false, or remove the head if it is stale"
        );
        Ok(())
    }
}
