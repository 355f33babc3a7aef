//! A plan's updates as layers, and adapters that are made of layers.

use lorafuse::*;
use serde_json::json;

use crate::experts;
use crate::support::*;

const V: &str = "model.layers.0.self_attn.v_proj";
const TABLE: &str = "model.embed_tokens";

fn layers(model: &Model, adapters: &[(&Folder, f64)]) -> Result<Layers> {
    let add = |fusion: Fusion, (adapter, scale): &(&Folder, f64)| {
        fusion.adapter(&Adapter::open(adapter).unwrap(), *scale)
    };
    adapters.iter().fold(Fusion::new(), add).plan(&model.map().catalog())?.layers()
}

/// Asserts that a layer's factors and scale multiply out to this `[out, in]`.
#[track_caller]
fn assert_update(layer: Result<Option<&Layer>>, want: &Nd) {
    let layer = layer.unwrap().expect("the weight should be adapted");
    let product = Nd::of(layer.b_transposed()).t().dot(&Nd::of(layer.a()));
    assert_rounded(&times(layer.scale().into(), &product).f32(), want);
}

fn times(scale: f64, matrix: &Nd) -> Nd {
    matrix.plus(scale - 1.0, matrix)
}

fn floats(array: &Nd) -> Vec<f32> {
    array.values.iter().map(|value| *value as f32).collect()
}

#[test]
fn each_weight_has_the_sum_of_its_updates_or_none() {
    let model = Model::llama(1, DType::BF16);
    let one = Lora::on(&model, &["q_proj", "v_proj"], 2, 2);
    let other = Lora::on(&model, &["v_proj"], 3, 3);
    let layers = layers(&model, &[(&one.peft(), 0.5), (&other.mlx(), -2.0)]).unwrap();

    let sum = times(0.5, &one.update(V)).plus(-2.0, &other.update(V));
    assert_update(layers.get(&format!("{V}.weight")), &sum);
    let q = "model.layers.0.self_attn.q_proj";
    assert_update(layers.get(&format!("{q}.weight")), &times(0.5, &one.update(q)));
    assert!(layers.get("model.layers.0.mlp.up_proj.weight").unwrap().is_none());
    for name in [V, "model.layers.1.self_attn.v_proj.weight"] {
        refused(layers.get(name), ErrorKind::InvalidArgument, &["no weight", name]);
    }
    refused(layers.expert(&format!("{V}.weight"), 0), ErrorKind::InvalidArgument, &["Layers::get"]);
}

#[test]
fn a_stage_has_only_its_own_weights() {
    let model = Model::llama(2, DType::F32);
    let lora = Lora::on(&model, &["v_proj"], 2, 2);
    let fusion = Fusion::new().adapter(&Adapter::open(lora.peft()).unwrap(), 1.0);
    let plan = fusion.stage(Stage::layers(0..1)).plan(&model.map().catalog()).unwrap();
    let layers = plan.layers().unwrap();
    assert_update(layers.get(&format!("{V}.weight")), &lora.update(V));
    let elsewhere = layers.get("model.layers.1.self_attn.v_proj.weight");
    refused(elsewhere, ErrorKind::InvalidArgument, &["stage"]);
}

#[test]
fn conv1d_layers_map_inputs_to_outputs_under_the_bases_names() {
    let shapes = [("attn.c_proj", [HIDDEN, HIDDEN]), ("mlp.c_fc", [4 * HIDDEN, HIDDEN])];
    let lora = Lora::new(shapes.map(|(it, shape)| (format!("transformer.h.0.{it}"), shape)), 2, 2);
    let layers = layers(&Model::gpt2(1), &[(&lora.peft(), 1.0)]).unwrap();
    for (module, _) in shapes {
        let want = lora.update(&format!("transformer.h.0.{module}"));
        assert_update(layers.get(&format!("h.0.{module}.weight")), &want);
    }
}

#[test]
fn a_quantized_projection_beside_conv1d_weights_is_not_transposed() {
    let shapes: [(&str, &[usize]); 2] =
        [("h.0.attn.c_attn.weight", &[32, 96]), ("h.0.attn.c_proj.weight", &[32, 32])];
    let mut model = Model::with(&shapes, json!({"model_type": "gpt2"}));
    model.quantize("h.0.attn.c_proj", 4, 32, DType::F16);
    let lora = Lora::new([("h.0.attn.c_proj", [32, 32])], 2, 2);
    let layers = layers(&model, &[(&lora.peft(), 1.0)]).unwrap();
    assert_update(layers.get("h.0.attn.c_proj.weight"), &lora.update("h.0.attn.c_proj"));
}

#[test]
fn quantized_weights_tables_and_stacked_experts_have_layers() {
    let mut model = Model::with(&[(&format!("{V}.weight"), &[10, 64])], json!({}));
    model.quantize(V, 4, 32, DType::F16);
    let lora = Lora::new([(V, [10, 64])], 2, 2);
    let packed = layers(&model, &[(&lora.mlx(), 1.0)]).unwrap();
    assert_update(packed.get(&format!("{V}.weight")), &lora.update(V));

    let mut draft = Draft::mlx("lora");
    let table = draft.embedding(TABLE, [VOCABULARY, HIDDEN]);
    let tied = layers(&Model::llama(1, DType::F32).tied(), &[(&draft.save(), 1.0)]).unwrap();
    assert_update(tied.get(&format!("{TABLE}.weight")), &times(1.5, &table));

    let (model, _) = experts::base(3, 5, experts::Form::Stacked);
    let module = format!("{}.experts.1.up_proj", experts::BLOCK);
    let lora = Lora::new([(&module, [5, experts::WIDTH])], 2, 2);
    let stacked = layers(&model, &[(&lora.peft(), 1.0)]).unwrap();
    let name = format!("{}.switch_mlp.up_proj.weight", experts::BLOCK);
    assert_update(stacked.expert(&name, 1), &lora.update(&module));
    assert!([0, 2].iter().all(|at| stacked.expert(&name, *at).unwrap().is_none()));
    refused(stacked.expert(&name, 3), ErrorKind::InvalidArgument, &["3 experts"]);
    refused(stacked.get(&name), ErrorKind::InvalidArgument, &["Layers::expert"]);
}

#[test]
fn factors_for_part_of_a_fused_weight_land_in_its_rows() {
    let lora =
        Lora::new([(format!("{}.experts.1.up_proj", experts::BLOCK), [5, experts::WIDTH])], 2, 2);
    let up = lora.update(lora.factors.keys().next().unwrap());
    for form in [experts::Form::Fused, experts::Form::GptOss] {
        let zero = experts::shapes(5).map(|[rows, cols]| Nd::from_fn(rows, cols, |_, _| 0.0));
        let [gate, _, down] = zero;
        let name = format!("{}.experts.gate_up_proj", experts::BLOCK);
        let want = &experts::store(&vec![[gate, up.clone(), down]], form)[&name];
        let layers = layers(&experts::base(3, 5, form).0, &[(&lora.peft(), 1.0)]).unwrap();
        assert_update(layers.expert(&name, 1), &want.reshaped(&want.shape[1..]));
    }
}

#[test]
fn a_change_that_layers_cannot_make_is_refused_before_any_is_asked_for() {
    let model = Model::llama(1, DType::F32);
    let mut dora = Draft::peft(json!({"use_dora": true}));
    dora.linear(V, [7, HIDDEN]);
    dora.add(&format!("{V}.lora_magnitude_vector"), &[7]);
    refused(layers(&model, &[(&dora.save(), 1.0)]), ErrorKind::Unsupported, &[V, "DoRA"]);

    let mut classifier = Draft::peft(json!({"modules_to_save": ["score"]}));
    classifier.linear(V, [7, HIDDEN]);
    classifier.add("score.weight", &[2, HIDDEN]);
    refused(layers(&model, &[(&classifier.save(), 1.0)]), ErrorKind::Unsupported, &["score"]);

    let convolution = Model::with(&[("conv.weight", &[6, 1, 3])], json!({}));
    let mut taps = Draft::peft(json!({}));
    taps.add("conv.lora_A.weight", &[2, 1, 3]);
    taps.add("conv.lora_B.weight", &[6, 2, 1]);
    refused(
        layers(&convolution, &[(&taps.save(), 1.0)]),
        ErrorKind::Unsupported,
        &["only a matrix"],
    );

    let head = Lora::new([("lm_head", [VOCABULARY, HIDDEN])], 2, 3);
    let untied = layers(&model, &[(&head.peft(), 1.0)]).unwrap();
    assert_update(untied.get("lm_head.weight"), &head.update("lm_head"));
    refused(layers(&model.tied(), &[(&head.peft(), 1.0)]), ErrorKind::Unsupported, &["untied"]);
}

#[test]
fn a_scale_for_one_call_multiplies_the_layers_own() {
    let mut random = Random(5);
    let [a, b, x, y] = [[5, 9], [4, 5], [1, 9], [1, 4]].map(|shape| random.array(&shape, 1.0));
    let layer = Layer::new(&floats(&a), &floats(&b), 5, 3.0).unwrap();
    let want = y.plus(-1.5, &x.dot(&b.dot(&a).t()));
    let mut output = floats(&y);
    refused(layer.apply_scaled(&floats(&x), &mut output, f32::MAX), ErrorKind::NotFinite, &[]);
    layer.apply_scaled(&floats(&x), &mut output, -0.5).unwrap();
    assert_rounded(&Tensor::from_f32(&output, &[1, 4]).unwrap(), &want);

    let [x, y] = [x, y].map(|row| row.f32().to_array().unwrap());
    assert_rounded(&layer.apply_batch_scaled(&x, &y, -0.5).unwrap().eval().unwrap(), &want);
    refused(layer.apply_batch_scaled(&x, &y, f32::NAN), ErrorKind::NotFinite, &[]);
}

#[test]
fn an_adapter_of_layers_fuses_and_is_saved_for_either_tool() {
    let (model, mut random) = (Model::llama(1, DType::F32), Random(7));
    let (mut made, mut expected) = (Vec::new(), std::collections::BTreeMap::new());
    let q = "model.layers.0.self_attn.q_proj";
    for (module, rank, scale) in [(q, 2, 0.75), (V, 3, -2.0), (TABLE, 1, 1.5)] {
        let name = format!("{module}.weight");
        let weight = model.get(&name);
        let [a, b] =
            [[rank, weight.cols()], [weight.rows(), rank]].map(|it| random.array(&it, 1.0));
        made.push((module, Layer::new(&floats(&a), &floats(&b), rank, scale).unwrap()));
        expected.insert(name, weight.plus(scale.into(), &b.dot(&a)));
    }
    let (base, output) = (model.save(), Folder::new());
    for dialect in [Dialect::Peft, Dialect::MlxLm] {
        let adapter = Adapter::from_layers(made.clone(), dialect).unwrap();
        let folder = output.join(&dialect.to_string());
        assert_eq!(adapter.save(&folder, dialect, &SaveOptions::new()).unwrap().modules(), 3);
        for adapter in [adapter, Adapter::open(folder).unwrap()] {
            assert_eq!(adapter.info().dialect(), Some(dialect));
            let fused = fuse_with(&base, Fusion::new().adapter(&adapter, 1.0)).unwrap();
            model.assert_fused(&fused, &expected);
        }
    }
}

#[test]
fn an_adapter_of_layers_keeps_a_scale_that_no_whole_alpha_states() {
    let model = Model::llama(1, DType::F32);
    for scale in [0.75, 0.3, -2.0, 0.0] {
        let lora = Lora { scale: scale.into(), ..Lora::on(&model, &["v_proj"], 2, 2) };
        let (b, a) = &lora.factors[V];
        let layer = Layer::new(&floats(a), &floats(b), 2, scale).unwrap();
        let adapter = Adapter::from_layers([(V, layer)], Dialect::Peft).unwrap();
        let fused = fuse_with(&model.save(), Fusion::new().adapter(&adapter, 1.0)).unwrap();
        model.assert_fused(&fused, &lora.expected(&model, 1.0));
    }
}

#[test]
fn layers_need_distinct_paths_of_modules() {
    let layer = Layer::new(&[1.0, 2.0], &[3.0], 1, 1.0).unwrap();
    let make = |modules: &[&str]| {
        Adapter::from_layers(modules.iter().map(|module| (*module, layer.clone())), Dialect::Peft)
    };
    assert_eq!(make(&[V]).unwrap().info().targets()[0].module(), V);
    refused(make(&[]), ErrorKind::InvalidArgument, &["at least one"]);
    refused(make(&[V, V]), ErrorKind::InvalidArgument, &["two layers"]);
    refused(make(&[&format!("{V}.weight")]), ErrorKind::InvalidArgument, &["without its .weight"]);
}
