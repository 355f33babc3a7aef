//! Fuses LoRA-family adapters into base model weights, on MLX: never silently wrong, and as fast as
//! copying the files.
//!
//! ```
//! let weights = lorafuse::load("examples/tiny/base", "examples/tiny/adapter")?;
//!
//! let query = weights.get("model.layers.0.self_attn.q_proj.weight").unwrap();
//! println!("{} {:?}, {} bytes", query.dtype(), query.shape(), query.bytes().len());
//! assert_eq!(weights.report().unwrap().tensors().len(), 4);
//! # Ok::<(), lorafuse::Error>(())
//! ```
//!
//! For anything more, open a [`Checkpoint`] and one or more [`Adapter`]s, and describe a [`Fusion`].
//! Planning it runs every check that needs no arithmetic. The [`Plan`] can then be loaded, fused
//! into a [`WeightMap`] or exported, with the same bytes each way.
//!
//! ```
//! use lorafuse::{Adapter, Checkpoint, ExportOptions, Fusion};
//!
//! # let scratch = tempfile::tempdir().unwrap();
//! # let output = scratch.path().join("fused");
//! let base = Checkpoint::open("examples/tiny/base")?;
//! let adapter = Adapter::open("examples/tiny/adapter")?;
//! let plan = Fusion::new().adapter(&adapter, 0.5).plan(base.catalog())?;
//! let report = plan.export(&base, output, &ExportOptions::new())?;
//! assert!(report.median_retained().unwrap() > 0.95);
//! # Ok::<(), lorafuse::Error>(())
//! ```
//!
//! - A [`Slot`] changes adapters while the model stays loaded.
//! - A [`Layer`] applies an update without fusing it.
//! - [`Adapter::blend`] and [`Adapter::save`] make new adapters for PEFT and mlx-lm.
//! - A [`Stage`] loads one part of a model that is too big for one machine, and [`distributed`]
//!   joins the machines.
//! - [`mlx`] has enough of MLX to compute with the weights.
//!
//! Bad input is an [`Error`] with a stable [`ErrorKind`], and never a panic.

#[cfg(target_endian = "big")]
compile_error!("safetensors files are little-endian, and lorafuse reads them as they are");

mod adapter;
mod checkpoint;
pub mod distributed;
mod dtype;
mod error;
mod exec;
mod export;
mod format;
mod layer;
mod limits;
mod load;
pub mod mlx;
mod names;
mod plan;
mod save;
mod slot;
mod storage;
mod verify;
mod weights;

pub use adapter::{
    Adapter, AdapterInfo, BlendOptions, Dialect, Method, ReadOptions, ScaleSource, TargetInfo,
};
pub use checkpoint::{Catalog, Checkpoint};
pub use dtype::DType;
pub use error::{Error, ErrorKind, Problem, Result};
pub use exec::Progress;
pub use export::ExportOptions;
pub use layer::Layer;
pub use load::load;
pub use mlx::tensor::Tensor;
pub use plan::{
    Action, Conv1dPolicy, Fusion, Layout, Ownership, Plan, Quantization, Report, Split, Stage,
    TensorReport,
};
pub use save::{SaveOptions, SaveReport};
pub use slot::{HotSwap, Slot};
pub use verify::{Finding, FindingKind, Verification};
pub use weights::WeightMap;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/stages.md")]
struct StagesManual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
