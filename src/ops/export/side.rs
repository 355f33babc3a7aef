//! All the side files of an export: those that the plan decided, and the base's others.

use crate::common::error::{ErrorKind, Result};
use crate::container::output::{Content, SideFiles};
use crate::container::{Checkpoint, damage};
use crate::plan::{Plan, planner};

pub fn files(plan: &Plan, checkpoint: &Checkpoint) -> Result<SideFiles> {
    let mut side = checkpoint.side_files()?;
    let planned = planner::side_for(plan, checkpoint.catalog())?;
    side.change_as(&planned.files);
    planned.stale.iter().for_each(|relative| side.leave_out(relative));
    let is_new = |warning: &&String| !plan.side.files.warnings.contains(warning);
    side.warnings.extend(planned.files.warnings.iter().filter(is_new).cloned());
    // The plan has checked the files that loaders read. Of the others we do not know the formats.
    for (relative, content) in &side.files {
        if let Content::Copy(path) = content
            && !planned.files.files.contains_key(relative)
            && let Err(error) = damage::check_is_fetched(path, ErrorKind::InvalidCheckpoint)
        {
            side.warnings.push(error.marked());
        }
    }
    Ok(side)
}
