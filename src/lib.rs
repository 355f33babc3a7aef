//! Fuses LoRA-family adapters into base model weights, on MLX: never silently wrong, and for a
//! 16-bit model about as fast as copying the files.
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
//! - [`Inputs`] opens paths and hub ids as the command does, and a [`HubRepository`] takes a result.
//! - [`Tensor::from_mlx`] and [`Tensor::as_mlx`] share arrays with an engine that has its own MLX.
//! - [`Plan::load_into`] and [`Plan::fuse_from`] work on memory that the caller owns.
//! - [`RunOptions`] follows and cancels a long call.
//! - A [`Slot`] changes adapters while the model stays loaded.
//! - [`Plan::layers`] gives each update as a [`Layer`], which applies it without fusing.
//! - [`Adapter::blend`] and [`Adapter::save`] make new adapters for PEFT and mlx-lm.
//! - [`extract()`] turns a fine-tuned model into an adapter, and a [`Rank`] makes an adapter smaller.
//! - A [`Stage`] loads one part of a model that is too big for one machine, and [`distributed`]
//!   joins the machines.
//! - A [`Summary`] gives the outcome of a job as the command prints it, for another front end.
//! - [`mlx`] has enough of MLX to compute with the weights.
//!
//! Bad input is an [`Error`] with a stable [`ErrorKind`], and never a panic.

#[cfg(target_endian = "big")]
compile_error!("safetensors files are little-endian, and lorafuse reads them as they are");

mod adapter;
mod api;
mod catalog;
mod codec;
mod common;
mod container;
mod dialect;
mod exec;
mod family;
mod hub;
mod io;
mod linalg;
pub mod mlx;
mod ops;
mod plan;
mod record;
mod update;

pub use adapter::ReadOptions;
pub use adapter::blend::BlendOptions;
pub use adapter::info::{AdapterInfo, TargetInfo};
pub use adapter::norm::UpdateNorm;
pub use api::adapter::{Adapter, SaveOptions};
pub use api::catalog::Catalog;
pub use api::checkpoint::Checkpoint;
pub use api::distributed;
pub use api::extract::{ExtractOptions, extract};
pub use api::fused::Fused;
pub use api::fusion::{Fusion, load};
pub use api::inputs::{Inputs, Opened};
pub use api::model_info::ModelInfo;
pub use api::need::Need;
pub use api::plan::Plan;
pub use api::repository::HubRepository;
pub use api::slot::{HotSwap, Slot, Swap};
pub use api::source::Source;
pub use api::stage::Stage;
pub use api::summary::{InputNames, Summary};
pub use api::tensor_info::TensorInfo;
pub use api::weights::WeightMap;
pub use catalog::Form;
pub use codec::Quantization;
pub use common::dtype::DType;
pub use common::error::{Error, ErrorKind, Problem, Result};
pub use common::message::Spelling;
pub use dialect::Dialect;
pub use dialect::reading::scale::ScaleSource;
pub use exec::{Progress, RunOptions};
pub use hub::Event;
pub use linalg::Rank;
pub use mlx::tensor::Tensor;
pub use ops::export::ExportOptions;
pub use ops::layer::{Layer, Layers};
pub use ops::save::SaveReport;
pub use ops::save::kept::Approximation;
pub use ops::save::prune::BlendMethod;
pub use ops::verify::{Finding, FindingKind, Verification};
pub use plan::place::layout::{Conv1dPolicy, Layout};
pub use plan::report::{Action, Report, TensorReport};
pub use plan::stage::{Ownership, Split};
pub use plan::step::request::QuantizedFormat;
pub use record::FusedAdapter;
pub use update::kinds::Method;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/serving.md")]
struct ServingManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/adapter-tools.md")]
struct AdapterToolsManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/stages.md")]
struct StagesManual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
