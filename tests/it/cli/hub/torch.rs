//! Repositories that have their model only in PyTorch's files.

use lorafuse::DType;

use super::*;
use crate::support::torch::{self, Format};
use crate::support::*;

const FUSE: &str = "fuse --model org/base --adapter adapter --output out --overwrite";

fn hub_with(desk: &Desk, base: &Folder) -> MockHub {
    desk.put("base", base);
    MockHub::start([("org/base", Repo::of(base))])
}

#[test]
fn the_one_file_is_fetched_and_then_serves_offline() {
    let desk = Desk::new();
    let base = torch::single(&desk.model, Format::Legacy);
    let hub = hub_with(&desk, base.write("tf_model.h5", ".").write("vocab.txt", "a"));
    run(&desk, &hub, FUSE).says(&[]);
    desk.assert_fused("out", 1.0);
    let wanted = ["org/base/config.json", "org/base/pytorch_model.bin", "org/base/vocab.txt"];
    assert_eq!(hub.take_downloads(), wanted);
    desk.run("verify --model org/base --adapter adapter --fused out").says(&[]);
}

#[test]
fn a_stage_fetches_only_its_shards() {
    let desk = Desk::new();
    let hub = hub_with(&desk, &torch::sharded(&desk.model, Format::Zip));
    run(&desk, &hub, &format!("{FUSE} --layers 1..3")).says(&["Fused 4 tensors"]);
    let mut shards = hub.take_downloads();
    shards.retain(|name| name.ends_with(".bin"));
    assert_eq!(shards, ["org/base/pytorch_model-1.bin", "org/base/pytorch_model-2.bin"]);
    desk.run("fuse --model base --adapter adapter --output local --layers 1..3").says(&[]);
    assert_same(&read_model(desk.folder.join("out")), &read_model(desk.folder.join("local")));
    run(&desk, &hub, FUSE).says(&[]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn check_and_inspect_fetch_the_pickle_and_no_values() {
    // So many tensors that the pickle takes a second request.
    let mut model = Model::llama(100, DType::F32).tied();
    let embedding = model.tensors["model.embed_tokens.weight"].clone();
    model.tensors.insert("lm_head.weight".into(), embedding);
    let desk = Desk::of(model);
    for format in [Format::Zip, Format::Legacy] {
        let hub = hub_with(&desk, &torch::single(&desk.model, format));
        for line in ["check --adapter adapter --json --model", "inspect --json"] {
            let mut local = desk.run(&format!("{line} base")).says(&[]).json();
            local["model"] = "org/base".into();
            assert_eq!(run(&desk, &hub, &format!("{line} org/base")).json(), local);
        }
        assert_eq!(hub.take_downloads(), ["org/base/config.json"]);
        fs::remove_dir_all(cache(&desk)).unwrap();
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_from_its_start() {
    let desk = Desk::new();
    for format in [Format::Zip, Format::Legacy] {
        let mut model = desk.model.clone();
        let large = Nd::from_fn(300, 300, |row, col| (row + col) as f64).tensor(DType::F32);
        model.tensors.insert("large".into(), large);
        let base = torch::single(&model, format);
        base.extend("pytorch_model.bin", 100_000);
        let hub = hub_with(&desk, &base);
        run(&desk, &hub, "inspect org/base").ends(1, &["pytorch_model.bin", "truncated"]);
    }
}
