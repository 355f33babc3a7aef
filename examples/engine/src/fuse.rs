//! All that the engine needs in order to fuse an adapter into its own arrays.

use anyhow::Result;
use lorafuse::{Adapter, Form, Fusion, Ownership, Report, Stage, Tensor, WeightMap};

use crate::mlx::{self, Array};
use crate::model::{Arrays, Model};

/// Fuses in place, with no array copied on the way in or out. After an error the model is as it was.
pub fn fuse(model: &mut Model, form: Form, adapter: &Adapter, scale: f64) -> Result<Report> {
    let mut map = WeightMap::new();
    for (name, array) in &model.arrays {
        // SAFETY: this is a live `mlx::core::array`, and no other thread has it.
        map.insert(name, unsafe { Tensor::from_mlx(array.as_ptr().cast()) }?);
    }
    map.set_config(&model.config);
    map.set_form(form);

    let mut fusion = Fusion::new().adapter(adapter, scale);
    if let Some(layers) = model.layers.clone() {
        fusion = fusion.stage(Stage::layers(layers).ownership(Ownership::Replicated));
    }
    let report = fusion.plan(&map.catalog())?.fuse_into(&mut map)?;

    // Fusing can add and remove tensors and change the config, so the engine takes the whole map.
    let mut arrays = Arrays::new();
    for (name, tensor) in map.iter() {
        // SAFETY: the pointer is to an `mlx::core::array`, which `tensor` keeps alive.
        let array = unsafe { &*tensor.as_mlx()?.cast::<Array>() };
        arrays.insert(name.into(), mlx::share(array)?);
    }
    model.arrays = arrays;
    if let Some(config) = map.config() {
        model.config = config.into();
    }
    Ok(report)
}
