//! What codes stand for.

use crate::mlx::cells::LevelSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// Each code is its own level. A tool may leave the lowest unused.
    Integers {
        bits: u8,
        lowest: u8,
    },
    E4M3,
    E2M1,
    /// bitsandbytes' two, which the weight's own table lists.
    Nf4,
    Fp4,
}

impl Levels {
    pub fn integers(bits: usize) -> Self {
        Self::Integers { bits: bits as u8, lowest: 0 }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Integers { bits, .. } => bits.into(),
            Self::E4M3 => 8,
            Self::E2M1 | Self::Nf4 | Self::Fp4 => 4,
        }
    }

    /// Integer formats go by the name of their tool.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Integers { .. } => None,
            Self::E4M3 => Some("fp8"),
            Self::E2M1 => Some("mxfp4"),
            Self::Nf4 => Some("nf4"),
            Self::Fp4 => Some("fp4"),
        }
    }

    pub fn kernel_set(self) -> LevelSet {
        match self {
            Self::Integers { .. } => LevelSet::Integers,
            Self::E4M3 => LevelSet::E4M3,
            Self::E2M1 => LevelSet::E2M1,
            Self::Nf4 | Self::Fp4 => LevelSet::Table,
        }
    }

    /// The zero point of a symmetric grid.
    pub fn middle(self) -> f32 {
        if let Self::Integers { bits, .. } = self { f32::from(1_u8 << (bits - 1)) } else { 0.0 }
    }

    /// The two lowest levels and the two highest, in order.
    pub fn ends(self, table: &[f32; 16]) -> [f32; 4] {
        match self {
            Self::Integers { bits, lowest } => {
                let (low, high) = (f32::from(lowest), f32::from(u8::MAX >> (8 - bits)));
                [low, low + 1.0, high - 1.0, high]
            }
            Self::E4M3 => [-448.0, -416.0, 416.0, 448.0],
            Self::E2M1 => [-6.0, -4.0, 4.0, 6.0],
            Self::Nf4 | Self::Fp4 => {
                let mut sorted = *table;
                sorted.sort_by(f32::total_cmp);
                [sorted[0], sorted[1], sorted[14], sorted[15]]
            }
        }
    }
}
