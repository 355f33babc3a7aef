//! The small matrices that updates are made of.

pub mod blocks;
pub mod cache;
pub mod dense;
pub mod matrix;
pub mod pair;
pub mod sum;
