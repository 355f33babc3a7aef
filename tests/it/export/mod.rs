//! Writing a checkpoint: what it holds, and that nothing else is ever harmed.

mod leftovers;
mod overwrite;
mod side_files;
mod torch;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use lorafuse::{
    Adapter, Checkpoint, DType, ErrorKind, ExportOptions, Fusion, Report, Result, Tensor,
};
use serde_json::json;

use crate::support::*;

struct Job {
    model: Model,
    lora: Lora,
    base: Folder,
    adapter: Folder,
    /// Holds the output, and nothing else.
    place: Folder,
}

impl Job {
    fn of(model: Model) -> Self {
        let lora = Lora::on(&model, &["q_proj", "v_proj"], 3, 2);
        Self { base: model.save(), adapter: lora.peft(), model, lora, place: Folder::new() }
    }

    fn new() -> Self {
        Self::of(Model::llama(2, DType::BF16))
    }

    fn out(&self) -> PathBuf {
        self.place.join("out")
    }

    fn export(
        &self,
        fusion: Fusion,
        to: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<Report> {
        let checkpoint = Checkpoint::open(&self.base)?;
        fusion.adapter(&Adapter::open(&self.adapter)?, 1.0).plan(checkpoint.catalog())?.export(
            &checkpoint,
            to,
            options,
        )
    }

    fn run(&self) -> Result<Report> {
        self.export(Fusion::new(), self.out(), &ExportOptions::new())
    }

    fn overwrite(&self, to: impl AsRef<Path>) -> Result<Report> {
        self.export(Fusion::new(), to, &ExportOptions::new().overwrite(true))
    }

    #[track_caller]
    fn assert_fused(&self) {
        self.model.assert_fused(&read_model(self.out()), &self.lora.expected(&self.model, 1.0));
        assert_eq!(self.beside(), ["out"]);
    }

    fn beside(&self) -> Vec<String> {
        fs::read_dir(&self.place)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }
}

#[test]
fn every_float_type_is_summed_in_f32_and_rounded_once() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let job = Job::of(Model::llama(2, dtype));
        let report = job.run().unwrap();
        job.assert_fused();
        assert!(read_model(job.out()).iter().all(|(_, tensor)| tensor.dtype() == dtype));
        assert_eq!(report.tensors().len(), 4);
    }
}

#[test]
fn shards_keep_their_names_and_the_index_stays_true() {
    let mut job = Job::of(Model::llama(20, DType::F16));
    // More shards than are kept open at once.
    let names: Vec<_> = job.model.tensors.keys().cloned().collect();
    job.base = Folder::sharded(&job.model.tensors, &job.model.config, |name| {
        names.iter().position(|other| other == name).unwrap() % 41
    });
    job.run().unwrap();
    job.assert_fused();
    let [before, after] = [job.base.path(), &job.out()]
        .map(|folder| read_json(folder.join("model.safetensors.index.json")));
    assert_eq!(after["weight_map"], before["weight_map"]);
    assert_eq!(
        after["metadata"]["total_size"],
        job.model.tensors.values().map(|tensor| tensor.bytes().len()).sum::<usize>()
    );
}

#[test]
fn many_blocks_give_the_same_files_on_any_number_of_threads() {
    let shapes = [
        ("model.layers.0.q_proj.weight", vec![1301, 1031]),
        ("model.other.weight", vec![2_500_003]),
    ];
    let job = Job::of(Model::of(shapes, DType::BF16, json!({})));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let progress = ExportOptions::new().progress({
        let seen = seen.clone();
        move |at| seen.lock().unwrap().push((at.done_bytes(), at.total_bytes()))
    });
    let report = job.export(Fusion::new().threads(1), job.out(), &progress).unwrap();
    job.assert_fused();
    let seen = seen.lock().unwrap();
    assert!(
        seen.len() >= 5
            && seen.is_sorted()
            && seen.last() == Some(&(report.bytes(), report.bytes())),
        "{seen:?}"
    );

    let other = Folder::new();
    assert_eq!(
        job.export(Fusion::new().threads(7), other.join("out"), &ExportOptions::new()).unwrap(),
        report
    );
    assert!(snapshot(&other) == snapshot(&job.place));
}

#[test]
fn a_dtype_converts_every_float_tensor_and_nothing_else() {
    let mut model = Model::llama(1, DType::F16);
    model.config["torch_dtype"] = "float16".into();
    let odd = [
        ("steps", DType::I64, vec![], 8),
        ("fp8", DType::F8E4M3, vec![3], 3),
        ("mask", DType::Bool, vec![1], 1),
        ("wide", DType::F64, vec![1], 8),
        ("none", DType::U8, vec![0, 2], 0),
    ];
    model.tensors.extend(odd.iter().map(|(name, dtype, shape, len)| {
        (name.to_string(), Tensor::from_bytes(*dtype, shape, &vec![1; *len]).unwrap())
    }));
    let job = Job::of(model);
    job.run().unwrap();
    job.assert_fused();

    job.export(Fusion::new().dtype(DType::F32), job.out(), &ExportOptions::new().overwrite(true))
        .unwrap();
    let mut expected = job.lora.expected(&job.model, 1.0);
    for (name, tensor) in
        job.model.tensors.iter().filter(|(_, tensor)| tensor.dtype() == DType::F16)
    {
        expected.entry(name.clone()).or_insert_with(|| Nd::of(tensor));
    }
    let written = read_model(job.out());
    job.model.assert_fused(&written, &expected);
    assert!(expected.keys().all(|name| written.get(name).unwrap().dtype() == DType::F32));
    assert_eq!(read_json(job.out().join("config.json"))["torch_dtype"], "float32");
}

#[test]
fn a_dtype_spares_the_vectors_that_a_16_bit_model_keeps_in_f32() {
    let (mut model, key) =
        (Model::llama(1, DType::F16), "model.layers.0.mlp.gate.e_score_correction_bias");
    model.tensors.insert(key.into(), Random(1).array(&[5], 7.0).f32());
    let narrowed =
        |model: &Model| fuse_with(&model.save(), Fusion::new().dtype(DType::BF16)).unwrap();
    model.tensors.insert("router.weight".into(), Random(2).array(&[2, 5], 1.0).f32());
    assert_eq!(narrowed(&model).get(key), Some(&model.tensors[key]));
    assert_eq!(narrowed(&model).get("router.weight").unwrap().dtype(), DType::BF16);
    assert!(
        narrowed(&Model::llama(1, DType::F32))
            .iter()
            .all(|(_, tensor)| tensor.dtype() == DType::BF16)
    );
}

#[test]
fn a_whole_series_of_shards_outranks_an_index_of_absent_ones() {
    let mut job = Job::new();
    job.base = Folder::sharded(&job.model.tensors, &job.model.config, |name| name.len() % 2);
    for shard in 0..2 {
        let renamed = format!("model-0000{}-of-00002.safetensors", shard + 1);
        fs::rename(job.base.join(&format!("model-{shard}.safetensors")), job.base.join(&renamed))
            .unwrap();
    }
    assert!(job.run().unwrap().warnings()[0].contains("no shard named by"));
    job.assert_fused();
    let index = read_json(job.out().join("model.safetensors.index.json"));
    assert_eq!(index["weight_map"]["lm_head.weight"], "model-00001-of-00002.safetensors");
}

#[test]
fn a_result_that_is_not_finite_is_refused_and_leaves_nothing() {
    let mut job = Job::of(Model::llama(2, DType::F16));
    job.lora.scale = 1e6;
    job.adapter = job.lora.peft();
    refused(
        job.export(Fusion::new(), job.place.join("new/folders/out"), &ExportOptions::new()),
        ErrorKind::NotFinite,
        &["layers.0.self_attn.q_proj", "overflows F16", "Fusion::dtype"],
    );
    assert!(job.beside().is_empty());
    job.export(
        Fusion::new().dtype(DType::BF16),
        job.place.join("new/folders/out"),
        &ExportOptions::new(),
    )
    .unwrap();

    let mut model = Model::llama(1, DType::F32);
    let mut weight = model.get("model.layers.0.self_attn.v_proj.weight");
    weight.values[40] = f64::INFINITY;
    model.tensors.insert("model.layers.0.self_attn.v_proj.weight".into(), weight.f32());
    refused(
        Job::of(model).run(),
        ErrorKind::NotFinite,
        &["the base's model.layers.0.self_attn.v_proj.weight"],
    );
}

/// Options that run `event` once, when the export is under way.
fn midway(event: impl Fn() + Send + Sync + 'static) -> ExportOptions {
    let has_happened = AtomicBool::new(false);
    ExportOptions::new().progress(move |_| {
        if !has_happened.swap(true, Ordering::Relaxed) {
            event();
        }
    })
}

#[test]
fn a_cancelled_export_leaves_the_earlier_output() {
    let job = Job::new();
    job.export(Fusion::new().dtype(DType::F32), job.out(), &ExportOptions::new()).unwrap();
    let (before, flag) = (snapshot(&job.place), Arc::new(AtomicBool::new(false)));
    let options = midway({
        let flag = flag.clone();
        move || flag.store(true, Ordering::Relaxed)
    });
    refused(
        job.export(Fusion::new(), job.out(), &options.cancel_on(flag).overwrite(true)),
        ErrorKind::Cancelled,
        &[],
    );
    assert_eq!((snapshot(&job.place), job.beside().len()), (before, 1));
}

#[test]
fn an_input_that_changes_during_the_run_is_an_error() {
    let truncate: fn(&Path) =
        |path| fs::File::options().write(true).open(path).unwrap().set_len(900).unwrap();
    let replace: fn(&Path) = |path| {
        fs::copy(path, path.with_extension("new")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    for (change, is_base) in [(truncate, true), (replace, true), (truncate, false)] {
        let job = Job::new();
        let path = if is_base {
            job.base.join("model.safetensors")
        } else {
            job.adapter.join("adapter_model.safetensors")
        };
        let options = midway(move || change(&path));
        refused(
            job.export(Fusion::new().threads(1), job.out(), &options),
            ErrorKind::Io,
            &["changed while it was in use"],
        );
        assert!(job.beside().is_empty());
    }
}

#[test]
fn of_two_runs_for_one_output_the_first_to_finish_wins() {
    let job = Arc::new(Job::new());
    let rival = midway({
        let job = job.clone();
        move || {
            job.run().unwrap();
            assert_eq!(
                job.beside().len(),
                2,
                "the rival removed the folder of a run that is alive"
            );
        }
    });
    refused(
        job.export(Fusion::new().dtype(DType::F32), job.out(), &rival),
        ErrorKind::Destination,
        &["exists"],
    );
    job.assert_fused();
}

#[test]
fn options_out_of_range_are_refused() {
    let job = Job::new();
    let refuse = |fusion, mention| {
        refused(
            job.export(fusion, job.out(), &ExportOptions::new()),
            ErrorKind::InvalidArgument,
            &[mention],
        )
    };
    let roundabout = job.export(Fusion::new(), job.place.join("no/../out"), &ExportOptions::new());
    refused(roundabout, ErrorKind::Destination, &["does not exist"]);
    refuse(Fusion::new().threads(0), "threads");
    refuse(Fusion::new().min_retained(f64::NAN), "from 0 to 1");
    refuse(Fusion::new().dtype(DType::I8), "I8");
    refuse(Fusion::new().bits(4), "not quantized");
    let on_gpu = job.export(
        Fusion::new().device(lorafuse::mlx::Device::Gpu),
        job.out(),
        &ExportOptions::new(),
    );
    if lorafuse::mlx::Device::Gpu.is_available() {
        job.assert_fused()
    } else {
        drop(refused(on_gpu, ErrorKind::Unsupported, &["no GPU"]))
    }
}
