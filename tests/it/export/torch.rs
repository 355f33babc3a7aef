//! Bases in `pytorch_model.bin`, whose results are safetensors.

use lorafuse::ErrorKind::{InvalidCheckpoint, Limit, Unsupported};

use super::*;
use crate::support::torch::{self, Format};

const FORMATS: [Format; 2] = [Format::Zip, Format::Legacy];
const FILE: &str = "pytorch_model.bin";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FLAG: &str = "tie_word_embeddings";

fn job(model: Model, save: fn(&Model, Format) -> Folder, format: Format) -> Job {
    Job { base: save(&model, format), ..Job::of(model) }
}

#[track_caller]
fn assert_exports(job: &Job) -> Vec<String> {
    job.run().unwrap();
    let expected = job.lora.expected(&job.model, 1.0);
    job.model.assert_fused(&read_model(job.out()), &expected);
    snapshot(job.out()).into_keys().collect()
}

/// A model that has its embedding under the head's name too.
fn saved_twice(model_type: &str, flag: Option<bool>) -> Model {
    let mut model = Model::llama(2, DType::F32);
    model.tensors.insert(HEAD.into(), model.tensors[EMBEDDING].clone());
    model.config = json!({"model_type": model_type, "num_hidden_layers": 2, FLAG: flag});
    model
}

#[test]
fn one_file_is_loaded_and_exported_with_its_views_in_order_and_aligned() {
    for format in FORMATS {
        let mut model = Model::llama(2, DType::BF16);
        model
            .tensors
            .insert("model.mask".into(), Tensor::from_bytes(DType::U8, &[3], &[1, 0, 1]).unwrap());
        let job = job(model, torch::single, format);
        assert_eq!(assert_exports(&job), ["config.json", "model.safetensors"]);
        assert_same(&fuse(&job.base, &job.adapter).unwrap(), &read_model(job.out()));
        let bytes = fs::read(job.out().join("model.safetensors")).unwrap();
        let (len, header) = ::safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        let is_aligned = |it: &&::safetensors::tensor::TensorInfo| {
            (8 + len + it.data_offsets.0).is_multiple_of(it.dtype.bitsize() / 8)
        };
        assert!(header.tensors().values().all(is_aligned));
    }
}

#[test]
fn shards_get_the_usual_names_and_an_index_and_no_old_weights_come_along() {
    for format in FORMATS {
        let job = job(Model::llama(2, DType::F32), torch::sharded, format);
        job.base.write("pytorch_model.fp16.bin", ".").write("training_args.bin", ".");
        let shard = |number| format!("model-0000{number}-of-00003.safetensors");
        let (index, shards) = ("model.safetensors.index.json", [1, 2, 3].map(shard));
        let names = ["config.json", &shards[0], &shards[1], &shards[2], index, "training_args.bin"];
        assert_eq!(assert_exports(&job), names);
        let index = read_json(job.out().join(index));
        assert_eq!(index["weight_map"]["model.layers.1.mlp.up_proj.weight"], shards[1]);
        assert_eq!(index["weight_map"].as_object().unwrap().len(), job.model.tensors.len());
        let bytes: usize = job.model.tensors.values().map(|it| it.bytes().len()).sum();
        assert_eq!(index["metadata"]["total_size"], bytes);
        assert!(Checkpoint::open(job.out()).unwrap().warnings().is_empty());
    }
}

#[test]
fn a_second_name_goes_only_if_transformers_would_tie_it_again() {
    for (model_type, flag, is_tied) in [
        ("llama", Some(true), true),
        ("gemma", None, true),
        ("llama", None, false),
        ("gemma", Some(false), false),
    ] {
        for save in [torch::single, torch::sharded] {
            let mut job = job(saved_twice(model_type, flag), save, Format::Zip);
            assert_eq!(Checkpoint::open(&job.base).unwrap().catalog().is_tied(), is_tied);
            job.model.tensors.retain(|name, _| !is_tied || name != HEAD);
            assert_exports(&job);
        }
    }
    // An unknown model's code may not tie anything, and a head of its own is no second name.
    assert_exports(&job(saved_twice("unheard_of", Some(true)), torch::single, Format::Zip));
    let mut model = Model::llama(2, DType::F32);
    model.config[FLAG] = true.into();
    assert_exports(&job(model, torch::single, Format::Zip));
}

#[test]
fn t5_stores_its_table_once_even_if_its_head_is_its_own() {
    let tables = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"];
    let config = json!({"model_type": "t5", FLAG: false});
    let mut model = Model::of([(HEAD, vec![5, 3])], DType::F32, config);
    model.tensors = tables.map(|it| (format!("{it}.weight"), model.tensors[HEAD].clone())).into();
    let checkpoint = Checkpoint::open(torch::single(&model, Format::Zip)).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.catalog().names()), [HEAD, "shared.weight"]);
}

#[test]
fn stages_know_a_tied_model_by_the_same_names_whichever_shards_they_have() {
    let base = torch::sharded(&saved_twice("gemma", None), Format::Zip);
    let names =
        || Vec::from_iter(Checkpoint::open(&base).unwrap().catalog().names().map(String::from));
    let with_all = names();
    fs::remove_file(base.join("pytorch_model-ends.bin")).unwrap();
    assert_eq!(names(), with_all);
}

#[test]
fn a_models_safetensors_win_but_an_index_alone_or_an_extra_does_not() {
    let job = job(Model::llama(1, DType::F32), torch::single, Format::Zip);
    let shards = |path: &Path| Checkpoint::open(path).unwrap().shards();
    let other = safetensors(&job.model.tensors, json!({}));
    job.base.write("value_head.safetensors", &other);
    assert_eq!(shards(job.base.path()), [FILE]);
    let index = json!({"weight_map": {HEAD: "model-00001-of-00002.safetensors"}});
    job.base.write("model.safetensors.index.json", index.to_string());
    assert_eq!(assert_exports(&job), ["config.json", "model.safetensors"]);
    job.base.write("model.safetensors", &other);
    assert_eq!(shards(job.base.path()), ["model.safetensors"]);
    assert_eq!(shards(&job.base.join(FILE)), [FILE]);
}

#[test]
fn a_file_that_is_cut_or_lengthened_or_holds_code_is_refused() {
    let (model, base) = (Model::llama(0, DType::F32), Folder::new());
    let open = |bytes: &[u8]| Checkpoint::open(base.write(FILE, bytes));
    for file in FORMATS.map(|format| torch::file(format, &model.tensors)) {
        open(&file).unwrap();
        for len in (0..file.len()).step_by(7).chain([file.len() - 1]) {
            refused(open(&file[..len]), InvalidCheckpoint, &[FILE, "again"]);
        }
    }
    let longer = [torch::file(Format::Legacy, &model.tensors), vec![0]].concat();
    refused(open(&longer), InvalidCheckpoint, &["describes"]);
    let code = b"\x80\x02cdecimal\nDecimal\n)R.";
    for file in [torch::zip(&[("data.pkl", code)]), [torch::LEGACY, code].concat()] {
        refused(open(&file), Unsupported, &[FILE, "decimal.Decimal"]);
    }
    base.write(FILE, [torch::LEGACY, b"X\xff\xff\xff\x7f"].concat()).extend(FILE, 1 << 32);
    refused(Checkpoint::open(&base), Limit, &["32000000 bytes"]);
    base.write("pytorch_model.bin.aria2", "");
    refused(Checkpoint::open(&base), InvalidCheckpoint, &["unfinished"]);
}

#[test]
fn a_file_that_changes_under_a_strided_tensor_is_noticed() {
    let mut model = Model::llama(1, DType::F32);
    model.tensors.retain(|name, _| name.ends_with("up_proj.weight"));
    let base = torch::single(&model, Format::Legacy);
    let checkpoint = Checkpoint::open(&base).unwrap();
    let plan = Fusion::new().plan(checkpoint.catalog()).unwrap();
    plan.load(&checkpoint).unwrap();
    base.extend(FILE, 1 << 20);
    refused(plan.load(&checkpoint), ErrorKind::Io, &["changed while"]);
}
