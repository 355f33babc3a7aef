//! Loading and exporting one stage of a model.

use std::fs;

use lorafuse::{
    Adapter, Checkpoint, DType, ErrorKind, ExportOptions, Fusion, HotSwap, Ownership, Slot, Split,
    Stage, WeightMap,
};
use serde_json::json;

use crate::support::*;

fn names(map: &WeightMap) -> Vec<&str> {
    map.iter().map(|(name, _)| name).collect()
}

fn outside_layers(map: &WeightMap) -> Vec<&str> {
    names(map).into_iter().filter(|name| !name.contains(".layers.")).collect()
}

fn with(adapter: &Folder, stage: Stage) -> Fusion {
    Fusion::new().adapter(&Adapter::open(adapter).unwrap(), 1.0).stage(stage)
}

fn plain(model: &Folder, stage: Stage) -> WeightMap {
    fuse_with(model, Fusion::new().stage(stage)).unwrap()
}

#[track_caller]
fn assert_part_of(part: &WeightMap, whole: &WeightMap) {
    for (name, tensor) in part.iter() {
        assert!(whole.get(name) == Some(tensor), "{name} differs from the whole fusion's");
    }
}

/// Layers of very different sizes.
fn lumpy(sizes: &[usize]) -> Model {
    let layers = sizes
        .iter()
        .enumerate()
        .map(|(layer, size)| (format!("model.layers.{layer}.w.weight"), vec![*size]));
    Model::of(layers, DType::F32, json!({}))
}

#[test]
fn every_layer_has_exactly_one_owner_for_any_counts_and_preset() {
    let mut random = Random(7);
    for layers in 1..=24 {
        let catalog =
            lumpy(&(0..layers).map(|_| 1 + random.below(50)).collect::<Vec<_>>()).map().catalog();
        for split in [Split::Even, Split::Bytes, Split::MlxLm] {
            for count in 1..=layers {
                let range = |index| {
                    Stage::split(&catalog, index, count, split).unwrap().layer_range().unwrap()
                };
                let mut ranges: Vec<_> = (0..count).map(range).collect();
                if split == Split::MlxLm {
                    ranges.reverse();
                }
                assert!(ranges.iter().all(|range| !range.is_empty()), "{split:?}: {ranges:?}");
                assert_eq!(
                    ranges.into_iter().flatten().collect::<Vec<_>>(),
                    Vec::from_iter(0..layers)
                );
            }
            refused(
                Stage::split(&catalog, 0, layers + 1, split),
                ErrorKind::InvalidArgument,
                &["too few"],
            );
            refused(
                Stage::split(&catalog, 1, 1, split),
                ErrorKind::InvalidArgument,
                &["count from 0"],
            );
        }
    }
}

#[test]
fn the_presets_divide_as_they_say() {
    let catalog = lumpy(&[90, 10, 10, 10, 30, 30, 60]).map().catalog();
    let ranges = |split| {
        [0, 1, 2]
            .map(|index| Stage::split(&catalog, index, 3, split).unwrap().layer_range().unwrap())
    };
    assert_eq!(ranges(Split::Even), [0..3, 3..5, 5..7]);
    assert_eq!(ranges(Split::MlxLm), [4..7, 2..4, 0..2]);
    assert_eq!(ranges(Split::Bytes), [0..1, 1..6, 6..7]);
}

#[test]
fn stages_together_are_the_whole_fusion_to_the_byte() {
    let model = Model::llama(5, DType::BF16);
    let lora = Lora::on(&model, &["q_proj", "v_proj", "lm_head"], 3, 2);
    let base = model.save();
    for adapter in [lora.peft(), lora.mlx()] {
        let checkpoint = Checkpoint::open(&base).unwrap();
        let mut together = WeightMap::new();
        for index in 0..3 {
            let stage = Stage::split(checkpoint.catalog(), index, 3, Split::Even).unwrap();
            let plan = with(&adapter, stage).plan(checkpoint.catalog()).unwrap();
            let (loaded, out) = (plan.load(&checkpoint).unwrap(), Folder::new());
            plan.export(&checkpoint, out.join("stage"), &ExportOptions::new()).unwrap();
            assert_same(&loaded, &read_model(out.join("stage")));
            for (name, tensor) in loaded.iter() {
                assert!(together.insert(name, tensor.clone()).is_none(), "two stages have {name}");
            }
        }
        assert_same(&together, &fuse(&base, &adapter).unwrap());
        model.assert_fused(&together, &lora.expected(&model, 1.0));
    }
}

#[test]
fn the_ends_own_what_is_outside_the_layers_unless_it_is_replicated() {
    let mut model = Model::llama(3, DType::F32);
    let extra = [
        "vision_tower.encoder.blocks.0.w.weight",
        "vision_tower.encoder.blocks.7.w.weight",
        "projector.linear_1.weight",
    ];
    model.tensors.extend(extra.map(|name| (name.into(), Random(3).array(&[2], 1.0).f32())));
    let base = model.save();
    assert_eq!(
        outside_layers(&plain(&base, Stage::layers(0..1))),
        ["model.embed_tokens.weight", extra[2], extra[0], extra[1]]
    );
    assert_eq!(outside_layers(&plain(&base, Stage::layers(1..2))), [""; 0]);
    assert_eq!(
        outside_layers(&plain(&base, Stage::layers(2..3))),
        ["lm_head.weight", "model.norm.weight"]
    );
    assert_eq!(
        outside_layers(&plain(&base, Stage::layers(1..2).ownership(Ownership::Replicated))).len(),
        6
    );
    refused(
        fuse_with(&base, Fusion::new().stage(Stage::layers(2..4))),
        ErrorKind::InvalidArgument,
        &["2..4", "0..3"],
    );
}

#[test]
fn a_config_with_more_layers_than_the_checkpoint_is_not_split() {
    let mut model = Model::llama(2, DType::F32);
    model.config["num_hidden_layers"] = 4.into();
    let checkpoint = Checkpoint::open(model.save()).unwrap();
    refused(
        Stage::split(checkpoint.catalog(), 0, 2, Split::Even),
        ErrorKind::InvalidCheckpoint,
        &["4 layers", "has 2"],
    );
}

#[test]
fn a_tower_with_more_layers_than_the_text_model_is_not_the_stack() {
    let text = (0..2).map(|layer| format!("language_model.model.layers.{layer}.q.weight"));
    let vision = (0..5).map(|layer| format!("vision_tower.encoder.layers.{layer}.q.weight"));
    let config =
        json!({"text_config": {"num_hidden_layers": 2}, "vision_config": {"num_hidden_layers": 5}});
    let base = Model::of(text.chain(vision).map(|name| (name, vec![2])), DType::F32, config).save();
    assert_eq!(Checkpoint::open(&base).unwrap().catalog().layer_count().unwrap(), 2);
    assert_eq!(
        names(&plain(&base, Stage::layers(1..2))),
        ["language_model.model.layers.1.q.weight"]
    );
    assert_eq!(plain(&base, Stage::layers(0..1)).len(), 6);
}

#[test]
fn a_tied_last_stage_gets_the_fused_embedding_or_the_untied_head() {
    let model = Model::llama(2, DType::F32).tied();
    let (base, key) = (model.save(), "model.embed_tokens.weight");
    // mlx-lm's factors for a table are [rows, rank] and [rank, width].
    let shared = Lora::new([("model.embed_tokens", [HIDDEN, VOCABULARY])], 2, 4);
    let last = fuse_with(&base, with(&shared.mlx(), Stage::layers(1..2))).unwrap();
    assert_rounded(
        last.get(key).unwrap(),
        &model.get(key).plus(1.0, &shared.update("model.embed_tokens").t()),
    );

    let head = Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 2, 5);
    let last = fuse_with(&base, with(&head.peft(), Stage::layers(1..2))).unwrap();
    assert_eq!(outside_layers(&last), ["lm_head.weight", "model.norm.weight"]);
    assert_rounded(
        last.get("lm_head.weight").unwrap(),
        &model.get(key).plus(1.0, &head.update("lm_head")),
    );
    let first = fuse_with(&base, with(&head.peft(), Stage::layers(0..1))).unwrap();
    assert_eq!(first.get(key), Some(&model.tensors[key]));
    assert_eq!(first.config(), last.config());
}

#[test]
fn a_map_with_only_a_stored_copy_of_the_tied_embedding_does_not_miss_its_update() {
    let (mut model, key) = (Model::llama(2, DType::F32).tied(), "lm_head.weight");
    model.tensors.insert(key.into(), model.tensors["model.embed_tokens.weight"].clone());
    let shared = Lora::new([("model.embed_tokens", [HIDDEN, VOCABULARY])], 2, 4);
    let (base, stage) = (model.save(), Stage::layers(1..2));
    let (mut map, fusion) = (plain(&base, stage.clone()), with(&shared.mlx(), stage));
    refused(fusion.plan(&map.catalog()), ErrorKind::Unsupported, &[key, "checkpoint's catalog"]);

    fusion.plan(Checkpoint::open(&base).unwrap().catalog()).unwrap().fuse_into(&mut map).unwrap();
    let wanted = model.get(key).plus(1.0, &shared.update("model.embed_tokens").t());
    assert_rounded(map.get(key).unwrap(), &wanted);
}

#[test]
fn two_stacks_need_a_predicate() {
    let keys = [
        "encoder.block.0.q.weight",
        "encoder.block.1.q.weight",
        "decoder.block.0.q.weight",
        "shared.weight",
    ];
    let model = Model::of(keys.map(|key| (key, vec![3, 2])), DType::F32, json!({"num_layers": 2}));
    let (base, lora) = (model.save(), Lora::on(&model, &["q"], 2, 1));
    refused(
        fuse_with(&base, with(&lora.peft(), Stage::layers(0..1))),
        ErrorKind::Unsupported,
        &["decoder.block and encoder.block", "Stage::matching"],
    );
    let decoder =
        fuse_with(&base, with(&lora.peft(), Stage::matching(|key| key.starts_with("decoder"))))
            .unwrap();
    assert_eq!(names(&decoder), [keys[2]]);
    assert_rounded(decoder.get(keys[2]).unwrap(), &lora.expected(&model, 1.0)[keys[2]]);
}

#[test]
fn every_stage_gives_the_same_refusal() {
    let gpt2 = Model::gpt2(3).save();
    let square = Lora::new([("model.h.2.attn.c_proj", [HIDDEN, HIDDEN])], 2, 1).mlx();
    let deep = Lora::new([("transformer.h.3.attn.c_proj", [HIDDEN, HIDDEN])], 2, 1).peft();
    let wide = Lora::new([("transformer.h.2.mlp.c_fc", [50, HIDDEN])], 2, 1).peft();
    for (adapter, kind, mention) in [
        (square, ErrorKind::Layout, "h.0.attn.c_attn.weight"),
        (deep, ErrorKind::Mismatch, "3 layers"),
        (wide, ErrorKind::Mismatch, "50"),
    ] {
        let whole = refused(fuse(&gpt2, &adapter), kind, &[mention]);
        for layer in 0..3 {
            assert_eq!(
                refused(
                    fuse_with(&gpt2, with(&adapter, Stage::layers(layer..layer + 1))),
                    kind,
                    &[]
                ),
                whole
            );
        }
    }
}

#[test]
fn a_stage_local_map_gets_the_same_bytes_and_the_same_guards() {
    let model = Model::llama(4, DType::F16);
    let base = model.save();
    let adapter = Lora::on(&model, &["q_proj", "1.mlp.up_proj", "lm_head"], 3, 2).peft();
    let (checkpoint, whole) = (Checkpoint::open(&base).unwrap(), fuse(&base, &adapter).unwrap());
    for range in [0..1, 1..3, 3..4] {
        let stage = Stage::layers(range);
        let held = plain(&base, stage.clone());
        for catalog in [checkpoint.catalog(), &held.catalog()] {
            let mut map = held.clone();
            with(&adapter, stage.clone()).plan(catalog).unwrap().fuse_into(&mut map).unwrap();
            assert_eq!(names(&map), names(&held));
            assert_part_of(&map, &whole);
        }
        let mut slot =
            Slot::with_options(held.clone(), Fusion::new().stage(stage.clone())).unwrap();
        slot.load_adapter(adapter.path(), 1.0).unwrap();
        assert_part_of(slot.weights(), &whole);

        let deep = Lora::new([("model.layers.4.self_attn.q_proj", [HIDDEN, HIDDEN])], 2, 1).peft();
        refused(
            with(&deep, stage).plan(&held.catalog()),
            ErrorKind::Mismatch,
            &["layers.4", "4 layers"],
        );
        // Without a stage, what the map lacks is an error and not somebody else's.
        refused(
            Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0).plan(&held.catalog()),
            ErrorKind::Mismatch,
            &["no such tensor"],
        );
    }
}

#[test]
fn a_stage_that_the_adapter_does_not_touch_is_normal() {
    let model = Model::llama(3, DType::F32);
    let (base, adapter) = (model.save(), Lora::on(&model, &["2.self_attn.q_proj"], 2, 1).peft());
    let stage = fuse_with(&base, with(&adapter, Stage::layers(0..2))).unwrap();
    assert_same(&stage, &plain(&base, Stage::layers(0..2)));
    assert!(stage.report().unwrap().tensors().is_empty());
}

#[test]
fn a_stage_needs_only_its_own_shards() {
    let model = Model::llama(4, DType::F32);
    let layer = |name: &str| name.split('.').nth(2).and_then(|layer| layer.parse().ok());
    let base = Folder::sharded(&model.tensors, &model.config, |name| layer(name).unwrap_or(9));
    let adapter = Lora::on(&model, &["q_proj", "lm_head"], 2, 1).peft();
    let (whole, stage) = (fuse(&base, &adapter).unwrap(), Stage::layers(1..3));

    let index_only = Folder::new();
    for file in ["config.json", "model.safetensors.index.json"] {
        fs::copy(base.join(file), index_only.join(file)).unwrap();
    }
    let shards = stage.shards(&Checkpoint::open(&index_only).unwrap()).unwrap();
    assert_eq!(shards, ["model-1.safetensors", "model-2.safetensors"]);
    fs::copy(base.join(&shards[0]), index_only.join(&shards[0])).unwrap();
    refused(
        fuse_with(&index_only, with(&adapter, stage.clone())),
        ErrorKind::NotFound,
        &["model-2.safetensors"],
    );

    fs::copy(base.join(&shards[1]), index_only.join(&shards[1])).unwrap();
    let loaded = fuse_with(&index_only, with(&adapter, stage.clone())).unwrap();
    assert_eq!(loaded.len(), 10);
    assert_part_of(&loaded, &whole);
    // Names in absent shards are still checked.
    let stranger = Lora::new([("model.layers.0.self_attn.k_proj", [HIDDEN, HIDDEN])], 2, 1).peft();
    refused(
        fuse_with(&index_only, with(&stranger, stage)),
        ErrorKind::Mismatch,
        &["layers.0.self_attn.k_proj"],
    );
    refused(
        fuse(&index_only, &adapter),
        ErrorKind::NotFound,
        &["model-0.safetensors", "model-3.safetensors"],
    );
}

#[test]
fn a_stage_reads_only_its_own_factors() {
    let model = Model::llama(2, DType::F32);
    let mut lora = Lora::on(&model, &["q_proj"], 2, 1);
    lora.factors.get_mut("model.layers.1.self_attn.q_proj").unwrap().1.values[3] = f64::NAN;
    let (base, adapter) = (model.save(), lora.peft());
    assert!(fuse_with(&base, with(&adapter, Stage::layers(0..1))).is_ok());
    refused(
        fuse_with(&base, with(&adapter, Stage::layers(1..2))),
        ErrorKind::NotFinite,
        &["layers.1"],
    );
}

#[test]
fn a_stage_needs_layers_and_tensors() {
    let flat = Model::with(&[("w.weight", &[2, 2])], serde_json::json!({})).map().catalog();
    refused(
        Stage::split(&flat, 0, 1, Split::Even),
        ErrorKind::Unsupported,
        &["no numbered layers"],
    );
    let mut model = Model::llama(1, DType::F32);
    model.config["num_hidden_layers"] = 1000.into();
    let split = Stage::split(&model.map().catalog(), 0, 2, Split::Bytes);
    refused(split, ErrorKind::InvalidCheckpoint, &["more than the model has tensors"]);

    let (base, place) = (model.save(), Folder::new());
    let base = Checkpoint::open(&base).unwrap();
    let plan = Fusion::new().stage(Stage::matching(|_| false)).plan(base.catalog()).unwrap();
    let export = plan.export(&base, place.join("out"), &Default::default());
    refused(export, ErrorKind::InvalidArgument, &["no tensors"]);
}

#[test]
fn of_two_stacks_the_one_with_the_configs_count_is_the_models() {
    let keys = ["a.layers.0.w", "a.layers.1.w", "b.layers.0.w"];
    let model = Model::with(&keys.map(|key| (key, &[1][..])), json!({"num_hidden_layers": 2}));
    let part = plain(&model.save(), Stage::layers(1..2));
    assert_eq!(names(&part), keys[1..]);
}

#[test]
fn a_layer_past_the_configs_count_goes_to_the_last_stage() {
    let keys = ["layers.0.w", "layers.1.w", "layers.2.w"];
    let model = Model::with(&keys.map(|key| (key, &[1][..])), json!({"num_hidden_layers": 2}));
    assert_eq!(names(&plain(&model.save(), Stage::layers(1..2))), keys[1..]);
}
