//! Models that the caller describes, and memory that the caller owns.

use std::time::Duration;

use lorafuse::*;
use serde_json::json;

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";

fn with(adapter: &Folder) -> Fusion {
    Fusion::new().adapter(&Adapter::open(adapter).unwrap(), 1.0)
}

/// A model's tensors in plain vectors.
fn owned(model: &Model) -> Vec<(TensorInfo, Vec<u8>)> {
    let own = |(name, tensor): (&String, &Tensor)| {
        (TensorInfo::new(name, tensor.dtype(), tensor.shape()).unwrap(), tensor.bytes().to_vec())
    };
    model.tensors.iter().map(own).collect()
}

fn lent(tensors: &[(TensorInfo, Vec<u8>)]) -> impl Iterator<Item = (&TensorInfo, &[u8])> {
    tensors.iter().map(|(info, bytes)| (info, &bytes[..]))
}

fn described(model: &Model) -> Catalog {
    let mut catalog = Catalog::new(owned(model).iter().map(|(info, _)| info)).unwrap();
    catalog.set_config(model.config.to_string());
    catalog
}

/// A buffer whose old contents would show.
fn dirty(tensor: &TensorInfo) -> Result<Vec<u8>> {
    Ok(vec![0xa5; tensor.byte_len()])
}

/// Does with a result what the documentation tells an engine to.
fn applied(mut map: WeightMap, fused: Fused<impl AsRef<[u8]>>) -> WeightMap {
    map.set_config(fused.config().unwrap());
    for name in fused.removed() {
        assert!(map.remove(name).is_some(), "{name} was not there");
    }
    for (info, bytes) in fused.into_tensors() {
        let tensor = Tensor::from_bytes(info.dtype(), info.shape(), bytes.as_ref()).unwrap();
        map.insert(info.name(), tensor);
    }
    map
}

#[test]
fn a_load_fills_unaligned_slices_of_one_arena() {
    // The two large tensors take several jobs each, one to compute and one to copy.
    let shapes: [(&str, &[usize]); 4] = [
        (&format!("{Q}.weight"), &[1100, 1001]),
        ("model.layers.0.mlp.up_proj.weight", &[1100, 1001]),
        ("model.empty", &[0, 3]),
        ("model.norm.weight", &[5]),
    ];
    let model = Model::with(&shapes, json!({"num_hidden_layers": 1}));
    let (lora, folder) = (Lora::on(&model, &["q_proj"], 1, 2), model.save());
    let base = Checkpoint::open(&folder).unwrap();
    let plan = with(&lora.peft()).threads(3).plan(base.catalog()).unwrap();

    let mut arena = vec![0xa5; plan.report().bytes() as usize + 1];
    let (mut free, mut asked) = (&mut arena[1..], Vec::new());
    let fused = plan.load_into(&base, &RunOptions::new(), |tensor| {
        asked.push(tensor.name().to_owned());
        Ok(free.split_off_mut(..tensor.byte_len()).unwrap())
    });
    model.assert_fused(&applied(WeightMap::new(), fused.unwrap()), &lora.expected(&model, 1.0));
    assert!(asked.iter().eq(model.tensors.keys()));
    assert_eq!(arena[0], 0xa5);
}

#[test]
fn lent_bytes_give_only_what_changes_and_the_new_config() {
    let model = Model::llama(2, DType::BF16).tied();
    let mut lora = Lora::on(&model, &["q_proj"], 3, 2);
    lora.factors.extend(Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 3, 3).factors);
    let (adapter, tensors) = (lora.peft(), owned(&model));
    let plan = with(&adapter).plan(&described(&model)).unwrap();

    let mut asked = 0;
    let fused = plan.fuse_from(lent(&tensors), &RunOptions::new(), |tensor| {
        asked += 1;
        dirty(tensor)
    });
    let map = applied(model.map(), fused.unwrap());
    assert_eq!(asked, 3);
    assert!(!map.catalog().is_tied());
    let mut untied = model.clone();
    untied
        .tensors
        .insert("lm_head.weight".into(), model.tensors["model.embed_tokens.weight"].clone());
    untied.assert_fused(&map, &lora.expected(&untied, 1.0));
}

#[test]
fn a_quantized_weight_gives_the_bytes_of_a_load_and_names_what_it_drops() {
    let mut model = Model::with(&[(&format!("{Q}.weight"), &[10, 64])], json!({}));
    model.quantize(Q, 4, 32, DType::F16);
    let (adapter, tensors) = (Lora::new([(Q, [10, 64])], 2, 2).mlx(), owned(&model));
    let dropped = [format!("{Q}.biases"), format!("{Q}.scales")];
    for (is_dense, removed) in [(false, &[][..]), (true, &dropped)] {
        let fusion = with(&adapter).dequantize(is_dense);
        let plan = fusion.plan(&described(&model)).unwrap();
        let fused = plan.fuse_from(lent(&tensors), &RunOptions::new(), dirty).unwrap();
        assert_eq!(fused.removed(), removed);
        let (map, loaded) =
            (applied(model.map(), fused), fuse_with(&model.save(), fusion).unwrap());
        assert_same(&map, &loaded);
        assert_eq!(map.catalog().quantized_weights().unwrap().is_empty(), is_dense);
    }
}

#[test]
fn a_stage_is_fused_from_its_own_tensors_and_has_a_summary() {
    let mut model = Model::llama(3, DType::F32);
    let mut lora = Lora::on(&model, &["v_proj"], 2, 2);
    let adapter = Adapter::open(lora.peft()).unwrap();
    model.tensors.retain(|name, _| name.contains("layers.1."));
    lora.factors.retain(|name, _| name.contains("layers.1."));
    let fusion = Fusion::new().adapter(&adapter, 1.0);
    refused(fusion.plan(&described(&model)), ErrorKind::Mismatch, &["layers.0."]);

    let plan = fusion.stage(Stage::layers(1..2)).plan(&described(&model)).unwrap();
    let fused = plan.fuse_from(lent(&owned(&model)), &RunOptions::new(), dirty).unwrap();
    let sources = InputNames::new().adapter("mine", &adapter, 1.0);
    let object = json!(Summary::of_load(&sources, &plan, fused.report(), Duration::from_secs(2)));
    let fields: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(
        fields.join(" "),
        "ok problems warnings seconds model adapters stage median_rounding_error median_retained \
         least_retained layout layout_evidence untied config_changes bytes tensors"
    );
    assert_eq!(object["stage"], json!({"first": 1, "end": 2, "model_layers": 3}));
    assert_eq!((&object["model"], &object["seconds"]), (&json!(null), &json!(2.0)));
    assert!((object["least_retained"].as_f64().unwrap() - 1.0).abs() < 1e-5);
    model.assert_fused(&applied(model.map(), fused), &lora.expected(&model, 1.0));
}

#[test]
fn wrong_buffers_and_wrong_tensors_are_refused() {
    let model = Model::llama(1, DType::F16);
    let adapter = Lora::on(&model, &["q_proj"], 2, 2).peft();
    let (plan, options) = (with(&adapter).plan(&described(&model)).unwrap(), RunOptions::new());
    let tensors = owned(&model);
    for len in [287, 289] {
        let fused = plan.fuse_from(lent(&tensors), &options, |_| Ok(vec![0; len]));
        refused(fused, ErrorKind::InvalidArgument, &[Q, "takes 288"]);
    }
    let full =
        |_: &TensorInfo| Err::<Vec<u8>, _>(Error::new(ErrorKind::OutOfMemory, "pool is full"));
    refused(plan.fuse_from(lent(&tensors), &options, full), ErrorKind::OutOfMemory, &["pool"]);

    let fuse = |tensors: &[_]| plan.fuse_from(lent(tensors), &options, dirty);
    let mut short = tensors.clone();
    short[0].1.pop();
    refused(fuse(&short), ErrorKind::InvalidArgument, &["lm_head.weight"]);
    refused(fuse(&tensors[..1]), ErrorKind::Mismatch, &[Q]);
    refused(fuse(&[&tensors[..], &tensors[..1]].concat()), ErrorKind::InvalidArgument, &["once"]);
    // These have the planned sizes.
    refused(fuse(&owned(&Model::llama(1, DType::BF16))), ErrorKind::Mismatch, &["plan again"]);
    let overflowing = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1e9);
    let plan = overflowing.plan(&described(&model)).unwrap();
    refused(plan.fuse_from(lent(&tensors), &options, dirty), ErrorKind::NotFinite, &[Q]);
}

#[test]
fn an_adapter_is_checked_against_a_model_that_has_no_values() {
    let adapter = Lora::new([(Q, [7, 12])], 2, 2).peft();
    let plan = |shape: &[usize]| {
        let tensor = TensorInfo::new(format!("{Q}.weight"), DType::BF16, shape)?;
        with(&adapter).plan(&Catalog::new([&tensor])?)
    };
    assert_eq!(plan(&[7, 12]).unwrap().report().tensors()[0].shape(), [7, 12]);
    refused(plan(&[12, 7]), ErrorKind::Mismatch, &["transposes"]);
    for shape in [&[1 << 31, 1][..], &[1 << 30; 3], &[0, 1 << 30, 1 << 30], &[1; 17]] {
        refused(plan(shape), ErrorKind::Limit, &["too large"]);
    }
    refused(TensorInfo::new("odd", DType::F4, &[3]), ErrorKind::InvalidArgument, &["whole bytes"]);
}

#[test]
fn a_catalogs_form_orients_a_square_projection() {
    let mut model = Model::gpt2(1);
    let key = "h.0.attn.c_proj.weight";
    model.tensors.retain(|name, _| name == key);
    let lora = Lora::new([("h.0.attn.c_proj", [HIDDEN, HIDDEN])], 2, 2);
    let (adapter, mut catalog) = (lora.peft(), described(&model));
    refused(with(&adapter).plan(&catalog), ErrorKind::Layout, &["Catalog::set_form"]);

    let update = lora.update("h.0.attn.c_proj");
    for (form, update) in [(Form::Original, update.t()), (Form::Mlx, update)] {
        catalog.set_form(form);
        let plan = with(&adapter).plan(&catalog).unwrap();
        let fused = plan.fuse_from(lent(&owned(&model)), &RunOptions::new(), dirty).unwrap();
        let expected = [(key.to_owned(), model.get(key).plus(1.0, &update))];
        model.assert_fused(&applied(model.map(), fused), &expected.into());
    }
    // The catalog now says that the model is converted, and these files are not.
    let (plan, folder) = (with(&adapter).plan(&catalog).unwrap(), model.save());
    refused(plan.load(&Checkpoint::open(&folder).unwrap()), ErrorKind::Mismatch, &["form"]);
}
