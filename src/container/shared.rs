//! Lets a result share the blocks of untouched tensors with its base, as XFS and Btrfs can.
//!
//! Linux shares a range only if it starts at the edge of a block in both files, and each call waits
//! for all other work on them. So neighbouring tensors are joined into long ranges, which are shared
//! before any worker starts. The workers then write what is left.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::output::Output;
use crate::common::error::{IoContext, Result};
use crate::io::header::{BLOCK, Stored};
use crate::io::input::Input;
use crate::io::staging::disk;

/// A shorter range is copied, since sharing it would fragment the file and save little.
const SHORTEST: u64 = 64 << 10;
/// The most that one call shares. An export can be cancelled between two calls.
const PIECE: u64 = 1 << 30;

/// A tensor that goes into a result as it is.
pub struct Untouched<'a> {
    /// Its shard and its offset there.
    pub place: (usize, u64),
    pub stored: &'a Stored,
}

/// Bytes of a shard that are those of an input, from the offset `from` on.
struct Stretch<'a> {
    shard: usize,
    to: Range<u64>,
    input: &'a Arc<Input>,
    from: u64,
}

/// The ranges of a result that are already in place, each with its shard's number, in order.
#[derive(Default, Deserialize, Serialize)]
pub struct Shared(Vec<(usize, Range<u64>)>);

impl Shared {
    /// Gives the empty shards in `folder` all that they can share. What the file system refuses is
    /// left to the workers, which report any fault behind the refusal.
    pub fn make<'a>(
        untouched: impl Iterator<Item = Untouched<'a>>,
        output: &Output,
        folder: &Path,
        proceed: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let (mut shared, mut untouched) = (Self::default(), untouched.peekable());
        let Some(first) = untouched.peek() else { return Ok(shared) };
        if first.stored.input.with_file(|file| disk::can_share(file, folder, BLOCK))? != Some(true)
        {
            return Ok(shared);
        }
        for Stretch { shard, to, input, from } in joined(untouched).filter_map(whole_blocks) {
            let path = folder.join(&output.shards[shard].name);
            let file = File::options().write(true).open(&path).or_cannot("write", &path)?;
            for start in to.clone().step_by(PIECE as usize) {
                proceed()?;
                let (from, len) = (from + (start - to.start), PIECE.min(to.end - start));
                if input.with_file(|it| disk::copy(it, from, &file, start, len))? == Some(len) {
                    shared.0.push((shard, start..start + len));
                }
            }
        }
        tracing::debug!(bytes = shared.bytes(), ranges = shared.0.len(), "shared with the base");
        Ok(shared)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(_, range)| range.end - range.start).sum()
    }

    /// The parts of a range of a shard that are still to be written.
    pub fn gaps(&self, shard: usize, mut rest: Range<u64>) -> Vec<Range<u64>> {
        let first = self.0.partition_point(|(own, it)| (*own, it.end) <= (shard, rest.start));
        let (mut gaps, end) = (Vec::new(), (shard, rest.end));
        for (_, held) in self.0[first..].iter().take_while(|(own, it)| (*own, it.start) < end) {
            gaps.push(rest.start..held.start);
            rest.start = held.end;
        }
        gaps.push(rest);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

/// Joins the tensors that follow each other in both files. Padding ends a stretch, as that of the
/// base need not be zeros.
fn joined<'a>(untouched: impl Iterator<Item = Untouched<'a>>) -> impl Iterator<Item = Stretch<'a>> {
    let mut all = Vec::from_iter(untouched.map(|Untouched { place: (shard, to), stored }| {
        let to = to..to + stored.part().bytes();
        Stretch { shard, to, input: &stored.input, from: stored.offset }
    }));
    all.sort_by_key(|it| (it.shard, it.to.start, it.to.end));
    all.dedup_by(|next, last| {
        let follows = (next.shard, next.to.start) == (last.shard, last.to.end)
            && Arc::ptr_eq(next.input, last.input)
            && next.from == last.from + (last.to.end - last.to.start);
        if follows {
            last.to.end = next.to.end;
        }
        follows
    });
    all.into_iter()
}

/// The part of a stretch that is worth sharing, if it has moved by whole blocks.
fn whole_blocks(stretch: Stretch) -> Option<Stretch> {
    let to = stretch.to.start.next_multiple_of(BLOCK)..stretch.to.end / BLOCK * BLOCK;
    let from = stretch.from + (to.start - stretch.to.start);
    (from.is_multiple_of(BLOCK) && to.start + SHORTEST <= to.end).then_some(Stretch {
        to,
        from,
        ..stretch
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::dtype::DType;

    #[test]
    fn the_gaps_are_exactly_the_bytes_that_are_not_shared() {
        let shared = Shared(vec![(0, 2..4), (0, 4..5), (0, 7..9), (2, 0..3), (3, 8..10)]);
        let is_shared = |shard, at| shared.0.iter().any(|it| it.0 == shard && it.1.contains(&at));
        for shard in 0..5 {
            for range in (0..12).flat_map(|end| (0..=end).map(move |start| start..end)) {
                let got = shared.gaps(shard, range.clone()).into_iter().flatten();
                assert!(got.eq(range.filter(|at| !is_shared(shard, *at))));
            }
        }
    }

    #[test]
    fn only_tensors_that_are_neighbours_in_both_files_are_joined() {
        let inputs = [(); 2].map(|()| Arc::new(Input::in_memory("", Vec::new())));
        let tensor = |input: usize, offset| Stored {
            name: "".into(),
            dtype: DType::U8,
            shape: [10][..].into(),
            input: inputs[input].clone(),
            offset,
        };
        let first = tensor(0, 100);
        for (place, stored, ends) in [
            ((0, 60), tensor(0, 110), &[70][..]),
            ((1, 60), tensor(0, 110), &[60, 70]),
            ((0, 60), tensor(1, 110), &[60, 70]),
            ((0, 60), tensor(0, 111), &[60, 70]),
            ((0, 61), tensor(0, 110), &[60, 71]),
            ((0, 61), tensor(0, 111), &[60, 71]),
        ] {
            let both = [
                Untouched { place, stored: &stored },
                Untouched { place: (0, 50), stored: &first },
            ];
            assert_eq!(Vec::from_iter(joined(both.into_iter()).map(|it| it.to.end)), ends);
        }
    }
}
