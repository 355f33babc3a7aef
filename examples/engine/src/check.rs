//! Checks the engine's fusions on the tiny example, and that it and lorafuse have one MLX between
//! them. It prints MLX's version. .ci/host-mlx runs it with each way of linking.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::thread;

use anyhow::Result;
use lorafuse::mlx::Array;
use lorafuse::{Adapter, Error, ErrorKind, Form};

use crate::fuse::fuse;
use crate::mlx;
use crate::model::{self, Model};

const WIDTH: usize = 32;
const RANK: usize = 4;
const SCALE: f32 = 2.0;

pub fn run() -> Result<()> {
    mlx::choose_settings()?;
    let adapter = Adapter::open("adapter")?;
    check_fusion(&adapter, None, 4)?;
    check_fusion(&adapter, Some(0..1), 2)?;
    check_fusion(&adapter, Some(1..2), 2)?;
    check_memory(&adapter)?;
    check_evaluation()?;
    assert!(mlx::has_its_settings()?, "lorafuse changed a setting of the engine's");
    assert_eq!(mlx::version(), lorafuse::mlx::version());
    println!("{}", mlx::version());
    Ok(())
}

/// Compares every value with `W + 2·B·A`, to within bf16's rounding. The arrays start unevaluated.
fn check_fusion(adapter: &Adapter, layers: Option<Range<usize>>, count: usize) -> Result<()> {
    let factors = model::read(Path::new("adapter/adapter_model.safetensors"))?;
    let base = Model::open(Path::new("base"), layers.clone())?;
    let mut model = Model::open(Path::new("base"), layers)?;
    assert_eq!(fuse(&mut model, Form::Original, adapter, 1.0)?.tensors().len(), count);
    assert!(model.arrays.keys().eq(base.arrays.keys()));

    let mut adapted = 0;
    for (name, array) in &model.arrays {
        let (before, after) = (mlx::values(&base.arrays[name])?, mlx::values(array)?);
        let module = name.trim_end_matches(".weight");
        let factor = |role| factors.get(&format!("base_model.model.{module}.lora_{role}.weight"));
        let Some((a, b)) = factor("A").zip(factor("B")) else {
            assert_eq!(before, after, "{name}");
            continue;
        };
        let (a, b) = (mlx::values(a)?, mlx::values(b)?);
        assert_eq!(before.len(), after.len());
        for (at, (before, after)) in before.iter().zip(after).enumerate() {
            let (row, col) = (at / WIDTH, at % WIDTH);
            let product: f32 = (0..RANK).map(|k| b[row * RANK + k] * a[k * WIDTH + col]).sum();
            let expected = before + SCALE * product;
            assert!((after - expected).abs() <= expected.abs() / 256.0 + 1e-9, "{name}[{at}]");
        }
        adapted += 1;
    }
    assert_eq!(adapted, count);
    Ok(())
}

fn addresses(model: &Model) -> Result<BTreeMap<String, usize>> {
    model.arrays.iter().map(|(name, array)| Ok((name.clone(), mlx::address(array)?))).collect()
}

/// A failure leaves every array where it was, and a fusion replaces only those that it changes.
fn check_memory(adapter: &Adapter) -> Result<()> {
    let mut model = Model::open(Path::new("base"), None)?;
    let before = addresses(&model)?;
    let error = fuse(&mut model, Form::Original, adapter, 3e38).unwrap_err();
    assert_eq!(error.downcast::<Error>()?.kind(), ErrorKind::NotFinite);
    assert_eq!(addresses(&model)?, before);

    let report = fuse(&mut model, Form::Original, adapter, 1.0)?;
    let mut moved = addresses(&model)?;
    moved.retain(|name, address| before[name] != *address);
    assert!(moved.keys().eq(report.tensors().iter().map(|tensor| tensor.name())));

    let active = mlx::active_memory();
    let loaded = lorafuse::load("base", "adapter")?;
    let bytes: usize = loaded.iter().map(|(_, tensor)| tensor.bytes().len()).sum();
    assert!(mlx::active_memory() >= active + bytes, "the weights are in another MLX's memory");
    Ok(())
}

/// lorafuse evaluates on this MLX from any thread, and running out of memory is an error.
fn check_evaluation() -> Result<()> {
    evaluate_often(0.5)?;
    thread::scope(|scope| {
        for number in 0..8 {
            scope.spawn(move || evaluate_often(number as f32).unwrap());
        }
    });
    let vast = Array::from_f32(&[1.0], &[])?.broadcast_to(&[1 << 30, 1 << 20])?;
    assert_eq!(vast.eval().unwrap_err().kind(), ErrorKind::OutOfMemory);
    Ok(())
}

fn evaluate_often(value: f32) -> Result<()> {
    for _ in 0..200 {
        let row = Array::from_f32(&[value, 1.0], &[1, 2])?;
        let length = row.matmul(&row.transpose(&[1, 0])?)?;
        assert_eq!(length.eval()?.to_f32()?, [value * value + 1.0]);
    }
    Ok(())
}
