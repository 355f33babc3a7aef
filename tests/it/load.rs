//! Fusing into memory, and reading adapters from it.

use lorafuse::*;
use serde_json::json;

use crate::support::*;

fn with(adapter: &Folder, scale: f64) -> Fusion {
    Fusion::new().adapter(&Adapter::open(adapter).unwrap(), scale)
}

#[test]
fn loading_fusing_into_a_map_and_exporting_give_the_same_bytes() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let model = Model::llama(2, dtype).tied();
        let mut lora = Lora::on(&model, &["q_proj", "v_proj", "up_proj"], 3, 2);
        let (base, adapter) = (model.save(), lora.peft());
        model.assert_fused(&load(&base, &adapter).unwrap(), &lora.expected(&model, 1.0));

        // Factors for the head untie it, which adds a tensor and changes the config.
        lora.factors.extend(Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 3, 3).factors);
        let (adapter, output) = (lora.peft(), Folder::new());
        let checkpoint = Checkpoint::open(&base).unwrap();
        let plan = with(&adapter, -0.7).plan(checkpoint.catalog()).unwrap();
        plan.export(&checkpoint, output.join("out"), &ExportOptions::new()).unwrap();
        let (loaded, mut map) = (plan.load(&checkpoint).unwrap(), model.map());
        with(&adapter, -0.7).plan(&map.catalog()).unwrap().fuse_into(&mut map).unwrap();
        assert_same(&loaded, &read_model(output.join("out")));
        assert_same(&loaded, &map);
        assert!(map.get("lm_head.weight").is_some() && !map.catalog().is_tied());
        assert_eq!(loaded.config(), map.config());
    }
}

#[test]
fn an_error_in_arithmetic_leaves_the_map_as_it_was() {
    let model = Model::llama(4, DType::F16);
    let mut lora = Lora::on(&model, &["q_proj", "v_proj"], 3, 2);
    for value in [f64::NAN, 1e9] {
        lora.factors.values_mut().last().unwrap().0.values[4] = value;
        let (adapter, mut map) = (lora.peft(), model.map());
        let plan = with(&adapter, 1.0).threads(1).plan(&map.catalog()).unwrap();
        refused(plan.fuse_into(&mut map), ErrorKind::NotFinite, &["layers.3.self_attn.v_proj"]);
        assert_same(&map, &model.map());
        assert!(map.report().is_none());
    }
}

#[test]
fn a_map_that_the_caller_built_gets_the_conv1d_verdict() {
    let model = Model::gpt2(1);
    let mut map: WeightMap = model.tensors.clone().into_iter().collect();
    let lora = Lora::new([("h.0.attn.c_proj", [HIDDEN, HIDDEN])], 2, 2);
    let mentions = ["h.0.attn.c_attn.weight", "h.0.attn.c_proj"];
    refused(with(&lora.mlx(), 1.0).plan(&map.catalog()), ErrorKind::Layout, &mentions);

    with(&lora.peft(), 1.0).plan(&map.catalog()).unwrap().fuse_into(&mut map).unwrap();
    let key = "h.0.attn.c_proj.weight";
    let expected = model.get(key).plus(1.0, &lora.update("h.0.attn.c_proj").t());
    model.assert_fused(&map, &[(key.to_owned(), expected)].into());
}

#[test]
fn a_plan_refuses_another_base() {
    let model = Model::llama(2, DType::F32);
    let adapter = Lora::on(&model, &["q_proj"], 2, 2).peft();
    let plan = with(&adapter, 1.0).plan(&model.map().catalog()).unwrap();
    for other in [Model::llama(3, DType::F32), Model::llama(2, DType::F16), model.tied()] {
        let (mut map, folder) = (other.map(), other.save());
        refused(plan.fuse_into(&mut map), ErrorKind::Mismatch, &["plan again"]);
        assert_same(&map, &other.map());
        refused(
            plan.load(&Checkpoint::open(&folder).unwrap()),
            ErrorKind::Mismatch,
            &["plan again"],
        );
    }
}

#[test]
fn an_adapter_is_read_from_bytes_up_to_the_callers_limit() {
    let model = Model::llama(1, DType::F32);
    let lora = Lora::on(&model, &["v_proj"], 2, 2);
    let (bytes, config) =
        (safetensors(&lora.mlx_tensors(), json!({})), lora.mlx_config().to_string());
    let read = |bytes: &[u8], limit| {
        Adapter::from_bytes(bytes, Some(&config), &ReadOptions::new().max_bytes(limit))
    };
    for limit in [bytes.len() as u64, u64::MAX] {
        let fusion = Fusion::new().adapter(&read(&bytes, limit).unwrap(), 1.0);
        model.assert_fused(&fuse_with(&model.save(), fusion).unwrap(), &lora.expected(&model, 1.0));
    }
    refused(read(&bytes, bytes.len() as u64 - 1), ErrorKind::Limit, &["limit"]);
    for length in 0..bytes.len() {
        refused(read(&bytes[..length], u64::MAX), ErrorKind::InvalidAdapter, &[]);
    }
}

const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Adapter, AdapterInfo, Catalog, Checkpoint, Error, Fusion, Layer, Plan)>();
    is_shareable::<(Report, Slot, Stage, Tensor, WeightMap, BlendOptions, SaveOptions, SaveReport)>(
    );
};
