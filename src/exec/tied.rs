//! A config can say that two stored tensors are tied when they are not. Only their values show it.

use super::Base;
use crate::common::error::{Result, ensure, zeros};
use crate::plan::Plan;
use crate::plan::tying::FLAG;

const PIECE: usize = 1 << 20;

/// Confirms that the stored tensors which the plan treats as one are equal.
pub fn check(plan: &Plan, base: &dyn Base) -> Result<()> {
    plan.equal.iter().try_for_each(|pair| check_pair(plan, base, pair))
}

fn check_pair(plan: &Plan, base: &dyn Base, [leader, copy]: &[String; 2]) -> Result<()> {
    let open = |name| Some((plan.base.describe(name).ok()?, base.origin(name).ok()?));
    let Some(((form, one), (other_form, other))) = open(leader).zip(open(copy)) else {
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
        "the base's config ties {copy} to {leader}, but the two differ, and loaders disagree on which counts; set {FLAG} to false, or remove {copy} if it is stale"
    );
    Ok(())
}
