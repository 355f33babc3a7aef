//! Reads a tensor whose values do not lie in row-major order, such as a transposed one, as if they
//! did. Only the bytes that are asked for and one window of the source are in memory.

use std::cmp::Reverse;

use crate::common::error::Result;

/// The most that one read of the source takes.
const WINDOW: usize = 256 << 10;
/// A read costs about as much as copying a few thousand bytes. So bytes that are not wanted are read
/// too, as long as the read is this short, or this many times as long as what is wanted.
const SHORT: usize = 2048;
const EXCESS: usize = 8;

/// Fills a buffer from an offset in the source.
pub type Read<'a> = &'a dyn Fn(u64, &mut [u8]) -> Result<()>;

/// Its length, and the bytes from one index to the next in the source and in row-major order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

/// Where each byte of a tensor is in its source.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Strided {
    start: u64,
    /// From the outermost. The last is the run of bytes that are neighbours in both orders.
    axes: Vec<Axis>,
}

impl Strided {
    /// For a tensor that is not empty and lies within its source. Its first value is at `start`, each
    /// has `size` bytes, and `strides` count values.
    pub fn new(start: u64, size: usize, shape: &[usize], strides: &[usize]) -> Self {
        let mut axes = vec![Axis { len: size, from: 1, to: 1 }];
        for (&len, stride) in shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            let inner = &mut axes[0];
            let axis = Axis { len, from: stride * size, to: inner.len * inner.to };
            if axis.from == inner.len * inner.from {
                inner.len *= len;
            } else {
                axes.insert(0, axis);
            }
        }
        Self { start, axes }
    }

    pub fn is_contiguous(&self) -> bool {
        self.axes.len() == 1
    }

    /// The size of the tensor in bytes.
    pub fn len(&self) -> u64 {
        (self.axes[0].len * self.axes[0].to) as u64
    }

    /// Reads from `offset` bytes into the tensor. The caller checks that the range is inside it.
    pub fn read_at(&self, offset: u64, mut into: &mut [u8], read: Read) -> Result<()> {
        let (mut at, mut window) = (offset as usize, Vec::new());
        // The range is cut into boxes: some indices of one axis, with the whole of each inner one.
        while let Some(outer) =
            self.axes.iter().position(|axis| at.is_multiple_of(axis.to) && axis.to <= into.len())
        {
            let index = |axis: &Axis| at / axis.to % axis.len;
            let from: usize = self.axes.iter().map(|axis| index(axis) * axis.from).sum();
            let mut axes = self.axes[outer..].to_vec();
            axes[0].len = (axes[0].len - index(&axes[0])).min(into.len() / axes[0].to);
            let (piece, run);
            (piece, into) = into.split_at_mut(axes[0].len * axes[0].to);
            (at, run) = (at + piece.len(), axes.len() - 1);
            axes[..run].sort_by_key(|axis| Reverse(axis.from));
            fill(&mut axes, self.start + from as u64, piece, &mut window, read)?;
        }
        Ok(())
    }
}

/// Reads a box, whose axes are in the source's order. It is halved until one read can take it.
fn fill(
    axes: &mut [Axis],
    from: u64,
    into: &mut [u8],
    window: &mut Vec<u8>,
    read: Read,
) -> Result<()> {
    let span = 1 + axes.iter().map(|axis| (axis.len - 1) * axis.from).sum::<usize>();
    let wanted: usize = axes.iter().map(|axis| axis.len).product();
    let is_one_read = span <= wanted.saturating_mul(EXCESS).clamp(SHORT, WINDOW);
    let Some(at) = axes.iter().position(|axis| axis.len > 1).filter(|_| !is_one_read) else {
        window.resize(span, 0);
        return read(from, window).map(|()| scatter(axes, window, into));
    };
    let (whole, half) = (axes[at], axes[at].len / 2);
    for (first, len) in [(0, half), (half, whole.len - half)] {
        axes[at].len = len;
        let from = from + (first * whole.from) as u64;
        fill(axes, from, &mut into[first * whole.to..], window, read)?;
    }
    axes[at] = whole;
    Ok(())
}

fn scatter(axes: &[Axis], from: &[u8], into: &mut [u8]) {
    match axes {
        // A copy whose length the compiler knows is one instruction.
        [axis, Axis { len: 2, .. }] => copy_runs(axis, 2, from, into),
        [axis, Axis { len: 4, .. }] => copy_runs(axis, 4, from, into),
        [run] => into[..run.len].copy_from_slice(&from[..run.len]),
        [axis, inner @ ..] => (0..axis.len)
            .for_each(|at| scatter(inner, &from[at * axis.from..], &mut into[at * axis.to..])),
        [] => {}
    }
}

#[inline(always)]
fn copy_runs(axis: &Axis, len: usize, from: &[u8], into: &mut [u8]) {
    for at in 0..axis.len {
        into[at * axis.to..][..len].copy_from_slice(&from[at * axis.from..][..len]);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const START: usize = 3;

    fn byte_at(offset: usize) -> u8 {
        (offset.wrapping_mul(0x9e37_79b9) >> 15) as u8
    }

    /// Compares a range with a plain loop, and gives the longest read and the sum of all reads.
    fn check(size: usize, shape: &[usize], strides: &[usize], at: usize, len: usize) -> [usize; 2] {
        let (mut got, reads) = (vec![0; len], Cell::new([0, 0]));
        let read = |from: u64, into: &mut [u8]| {
            into.iter_mut().zip(from as usize..).for_each(|(byte, at)| *byte = byte_at(at));
            reads.update(|[longest, sum]| [longest.max(into.len()), sum + into.len()]);
            Ok(())
        };
        let view = Strided::new(START as u64, size, shape, strides);
        view.read_at(at as u64, &mut got, &read).unwrap();
        let expected = (at..at + len).map(|byte| {
            let (mut index, mut value) = (byte / size, 0);
            for (len, stride) in shape.iter().zip(strides).rev() {
                value += index % len * stride;
                index /= len;
            }
            byte_at(START + value * size + byte % size)
        });
        assert!(got.into_iter().eq(expected), "{size} {shape:?} {strides:?} at {at}, {len} bytes");
        reads.get()
    }

    #[test]
    fn every_range_of_every_kind_of_view_is_in_row_major_order() {
        let views: [(&[usize], &[usize]); 8] = [
            (&[], &[]),
            (&[3, 4], &[1, 3]),
            (&[3, 4], &[9, 1]),
            (&[3, 1, 4], &[0, 7, 2]),
            (&[3, 4], &[1, 1]),
            (&[2, 3, 2], &[1, 4, 2]),
            (&[2, 3, 2], &[3, 1, 6]),
            (&[3, 4], &[700, 5000]),
        ];
        for (size, (shape, strides)) in [1, 2, 4].into_iter().flat_map(|it| views.map(|v| (it, v)))
        {
            let bytes = size * shape.iter().product::<usize>();
            for (at, end) in (0..=bytes).flat_map(|end| (0..=end).map(move |at| (at, end))) {
                check(size, shape, strides, at, end - at);
            }
        }
    }

    #[test]
    fn a_large_view_is_read_in_windows_and_its_gaps_are_skipped() {
        let [longest, _] = check(2, &[400, 700], &[1, 400], 0, 560_000);
        assert!(longest <= WINDOW);
        let [longest, _] = check(4, &[2, 70_000], &[70_001, 1], 0, 560_000);
        assert!(longest <= WINDOW);
        // Ten rows of a transposed matrix touch all of its 200 MB.
        let [_, sum] = check(2, &[100_000, 1000], &[1, 100_000], 14_000, 20_000);
        assert_eq!(sum, 20_000);
    }
}
