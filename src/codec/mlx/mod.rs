//! MLX's quantized formats, and how a model that uses them names its tensors.
//!
//! A module `M` is quantized if it has `M.scales` beside `M.weight`. Only the config says in which
//! format.

pub mod affine;
pub mod mxfp4;
pub mod mxfp8;
pub mod nvfp4;
mod packing;
mod settings;
pub mod small_float;

use serde_json::Value;

use super::config::FIELDS;
use super::{Member, Quantizer, Storage};
use crate::catalog::Catalog;
use crate::common::dtype::DType;
use crate::common::error::{Result, bail, ensure, error};
use crate::common::names;
use crate::common::part::Shape;
use affine::Affine;
use packing::{BIASES, COMPANIONS, SCALES};
use settings::Settings;

/// The formats whose name fixes their width and group size.
const FIXED: [Storage; 3] = [MXFP4, Storage(Member::Mxfp8), Storage(Member::Nvfp4)];

pub const MXFP4: Storage = Storage(Member::Mxfp4);

/// The affine format with scales of the type `real`, by default in groups of MLX's usual size.
pub fn affine_format(bits: usize, group_size: Option<usize>, real: DType) -> Storage {
    let group_size = group_size.unwrap_or(settings::DEFAULT.group_size);
    Storage(Member::Affine(Affine { bits, group_size, real }))
}

/// What a config says of a model whose modules have this format, unless they state another.
pub fn description(storage: Storage) -> Value {
    storage.quantization().map(settings::entry).unwrap_or_default()
}

pub struct Mlx;

impl Quantizer for Mlx {
    fn claims(&self, catalog: &Catalog, key: &str) -> bool {
        let Some(prefix) = key.strip_suffix("weight") else { return false };
        // The scales sort shortly before the weight, so they can be found without building a name.
        let mut leaves = catalog.names_back_from(key).map_while(|name| name.strip_prefix(prefix));
        leaves.next() == Some("weight") && leaves.find(|leaf| *leaf <= SCALES) == Some(SCALES)
    }

    fn owner(&self, catalog: &Catalog, key: &str) -> Option<String> {
        let is_companion = COMPANIONS.contains(&names::leaf(key));
        let weight = is_companion.then(|| names::join(names::parent(key), "weight"))?;
        self.claims(catalog, &weight).then_some(weight)
    }

    fn companions(&self, _catalog: &Catalog, key: &str) -> Vec<String> {
        COMPANIONS.map(|leaf| names::join(names::parent(key), leaf)).into()
    }

    fn describe(&self, catalog: &Catalog, key: &str) -> Result<(Storage, Shape)> {
        catalog.describe(key)?;
        let (real, scales_shape) = catalog.describe(&names::join(names::parent(key), SCALES))?;
        let settings = configured(catalog, key)?;
        let storage = storage(settings, real).map_err(|error| error.within(key))?;

        let (groups, outer) = scales_shape.split_last().unwrap_or((&0, &[]));
        let cols = groups.saturating_mul(settings.group_size);
        storage.check(cols).map_err(|error| error.within(key))?;
        let shape = [outer, &[cols]].concat();
        check_tensors(catalog, key, storage, &shape)?;
        Ok((storage, shape.into()))
    }
}

/// What the config says about the weight `key`.
fn configured<'a>(catalog: &'a Catalog, key: &str) -> Result<Settings<'a>> {
    catalog.config.fields()?;
    let mut descriptions = FIELDS.iter().flat_map(|field| catalog.config.all(field));
    descriptions.find_map(|description| Settings::read(description, names::parent(key))).ok_or_else(|| {
        error!(InvalidCheckpoint, "{key} is quantized, but config.json gives no bits and group_size for it; use the config that came with the weights")
    })
}

/// The format with these settings, for a weight whose scales are of type `real`.
fn storage(settings: Settings, real: DType) -> Result<Storage> {
    let Settings { mode, bits, group_size } = settings;
    let mut formats = FIXED.into_iter().chain([affine_format(bits, Some(group_size), real)]);
    formats.find(|format| format.quantization().map(Settings::from) == Some(settings)).ok_or_else(
        || error!(Unsupported, "MLX has no {mode} format of {bits} bits in groups of {group_size}"),
    )
}

/// Checks that the weight's module has the tensors that its format needs, and no others that
/// could change its values.
fn check_tensors(catalog: &Catalog, key: &str, storage: Storage, shape: &[usize]) -> Result<()> {
    let (module, parts) = (names::parent(key), storage.parts(key, shape));
    for part in &parts {
        if catalog.is_absent(&part.name) {
            catalog.describe(&part.name)?;
        }
        let found = catalog.describe(&part.name).ok();
        ensure!(
            found == Some((part.dtype, &part.shape)),
            InvalidCheckpoint,
            "config.json says that {key} is {storage}, so {} should be {} {:?}, but it is {}; use the config that came with the weights",
            part.name,
            part.dtype,
            part.shape,
            found.map_or("missing".into(), |(dtype, shape)| format!("{dtype} {shape:?}"))
        );
    }
    let is_unknown = |name: &&str| {
        names::parent(name) == module
            && !["weight", "bias", SCALES, BIASES].contains(&names::leaf(name))
    };
    if let Some(other) = catalog.names_in(module).find(is_unknown) {
        bail!(
            Unsupported,
            "the quantized {key} comes with {other}, which lorafuse cannot decode it with; use the unquantized model, and quantize the result"
        );
    }
    let biases = names::join(module, BIASES);
    ensure!(
        !catalog.has(&biases) || parts.iter().any(|part| part.name == biases),
        InvalidCheckpoint,
        "config.json says that {key} is {storage}, but it has biases, as affine weights do"
    );
    Ok(())
}
