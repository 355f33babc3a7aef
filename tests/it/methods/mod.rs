//! AdaLoRA, OFT, BOFT, VeRA, HRA, MiSS, HiRA, LN tuning, PiSSA and OLoRA. tests/interop checks the
//! same against PEFT.

pub mod cases;
mod layers;
mod refusals;

use cases::*;
use lorafuse::{Adapter, DType, Dialect, FindingKind, Fusion, Method, ReadOptions, SaveOptions};
use serde_json::json;

use crate::support::*;
use crate::verify::{assert_finds, verify};

const MODULE: &str = "h.0.mlp.c_fc";
const KEY: &str = "h.0.mlp.c_fc.weight";
const SMALL: [usize; 2] = [24, 48];

/// A model whose fused QKV shows that its layer is Conv1D, or that it is linear.
fn model([out, input]: [usize; 2], is_conv1d: bool) -> Model {
    let [qkv, own] = if is_conv1d { [[2, 6], [input, out]] } else { [[6, 2], [out, input]] };
    Model::with(&[("h.0.attn.c_attn.weight", &qkv), (KEY, &own)], json!({}))
}

fn adapted(case: &Case, model: &Model, is_conv1d: bool) -> Nd {
    if is_conv1d { (case.adapt)(&model.get(KEY).t()).t() } else { (case.adapt)(&model.get(KEY)) }
}

fn open(draft: &Draft) -> lorafuse::Result<Adapter> {
    Adapter::open(save(draft))
}

fn saving_for(base: &Folder) -> SaveOptions {
    SaveOptions::new().overwrite(true).base(&lorafuse::Checkpoint::open(base).unwrap())
}

fn with(model: &Model, key: &str, tensor: lorafuse::Tensor) -> Model {
    let mut model = model.clone();
    model.tensors.insert(key.into(), tensor);
    model
}

#[test]
fn every_option_gives_its_formula_on_linear_and_conv1d_layers() {
    for shape in [SMALL, [32, 32]] {
        for (at, case) in all(MODULE, shape).iter().enumerate() {
            println!("case {at}: {}", case.name);
            assert_eq!(open(&case.draft).unwrap().info().methods()[0].to_string(), case.name);
            for is_conv1d in [false, true] {
                let model = model(shape, is_conv1d);
                let got = fuse(&model.save(), &save(&case.draft)).unwrap();
                model.assert_fused(&got, &[(KEY.into(), adapted(case, &model, is_conv1d))].into());
            }
        }
    }
}

#[test]
fn weights_of_several_blocks_are_cut_anywhere() {
    // A Conv1D weight is cut after 84 inputs, which is inside a rotation's block.
    let shape = [5568, 96];
    let models = [false, true].map(|is_conv1d| model(shape, is_conv1d));
    let folders = models.each_ref().map(Model::save);
    for case in streamed(MODULE, shape).into_iter().chain([olora(MODULE, shape)]) {
        println!("{}", case.name);
        let adapter = open(&case.draft).unwrap();
        for (at, (model, folder)) in models.iter().zip(&folders).enumerate() {
            let [one, three] = [1, 3].map(|threads| {
                fuse_with(folder, Fusion::new().adapter(&adapter, 1.0).threads(threads)).unwrap()
            });
            assert_rounded(one.get(KEY).unwrap(), &adapted(&case, model, at == 1));
            assert_same(&one, &three);
        }
    }
}

#[test]
fn each_change_is_measured_against_the_base_scaled_and_summed() {
    for is_conv1d in [false, true] {
        let model = model(SMALL, is_conv1d);
        let (base, mut fusion, mut want) = (model.get(KEY), Fusion::new(), model.get(KEY));
        for (case, scale) in
            all(MODULE, SMALL).iter().zip([0.5, -0.25, 1.0, 0.125, 0.75].iter().cycle())
        {
            fusion = fusion.adapter(&open(&case.draft).unwrap(), *scale);
            want = want.plus(*scale, &adapted(case, &model, is_conv1d).plus(-1.0, &base));
        }
        assert_rounded(fuse_with(&model.save(), fusion).unwrap().get(KEY).unwrap(), &want);
    }
}

#[test]
fn verify_passes_a_right_merge_and_finds_wrong_ones() {
    for (at, case) in all(MODULE, SMALL).iter().enumerate() {
        println!("case {at}: {}", case.name);
        let adapter = save(&case.draft);
        for (is_conv1d, dtype) in [(false, DType::F32), (true, DType::F32), (false, DType::BF16)] {
            let base = model(SMALL, is_conv1d);
            let base = with(&base, KEY, base.get(KEY).tensor(dtype));
            let (old, mut new) = (base.get(KEY), adapted(case, &base, is_conv1d));
            let finds = |values: &Nd, kinds: &[FindingKind]| {
                let found = verify(&base, &adapter, with(&base, KEY, values.tensor(dtype)).save());
                assert_finds(&found, &Vec::from_iter(kinds.iter().map(|kind| (*kind, KEY))));
            };
            finds(&new, &[]);
            finds(&old, &[FindingKind::MissingUpdate]);
            if dtype == DType::F32 {
                finds(&old.plus(0.5, &new.plus(-1.0, &old)), &[FindingKind::WrongScale]);
                new.values[5] += 2e-4;
                finds(&new, &[FindingKind::WrongValues]);
            }
        }
    }
}

#[test]
fn a_weight_that_mlx_quantized_is_updated_from_its_decoded_values() {
    let shape = [24, 64];
    let mut model = Model::with(&[("w.weight", &shape)], json!({}));
    model.quantize("w", 8, 32, DType::F32);
    for case in streamed("w", shape) {
        let want = (case.adapt)(&unpack(&model.map(), "w"));
        let fusion = Fusion::new().adapter(&open(&case.draft).unwrap(), 1.0);
        let dense = fuse_with(&model.save(), fusion.clone().dequantize(true)).unwrap();
        assert_rounded(dense.get("w.weight").unwrap(), &want);
        let packed = fuse_with(&model.save(), fusion).unwrap();
        let steps = Nd::of(packed.get("w.scales").unwrap()).values;
        for (at, error) in unpack(&packed, "w").plus(-1.0, &want).values.iter().enumerate() {
            assert!(error.abs() <= steps[at / 32].abs() * 1.001, "{}: {error}", case.name);
        }
    }
}

#[test]
fn a_convolution_is_changed_as_a_matrix_of_channels_times_taps() {
    let (model, shape) = (Model::with(&[("w.weight", &[6, 4, 2, 2])], json!({})), [6, 16]);
    let reshaped = |mut case: Case, tensors: &[(&str, &[usize])]| {
        for (key, shape) in tensors {
            let values = Nd::of(&case.draft.tensors[*key]).reshaped(shape);
            case.draft.tensors.insert(key.to_string(), values.f32());
        }
        case
    };
    for case in [
        adalora("w", shape),
        oft("w", 16, 8, json!({}), NEUMANN),
        hra("w", 16, false),
        reshaped(boft("w", shape, 2, 4), &[("w.boft_s", &[1, 6])]),
        reshaped(hira("w", shape), &[("w.hira_A", &[2, 4, 2, 2]), ("w.hira_B", &[6, 2, 1, 1])]),
    ] {
        let want = (case.adapt)(&model.get("w.weight").reshaped(&shape)).reshaped(&[6, 4, 2, 2]);
        case.draft.assert_gives(&model, [("w.weight", want)]);
    }
}

#[test]
fn oft_turns_what_an_embedding_gives_and_hira_multiplies_it() {
    let model = Model::with(&[("wpe.weight", &[4, 4])], json!({}));
    let (table, mut oft) = (model.get("wpe.weight"), draft("OFT", json!({})));
    let blocks = oft_blocks(&mut oft, "wpe.oft_embedding_R.weight", [1, 4], NEUMANN);
    let mut hira = draft("HIRA", json!({}));
    let gains = hira.product("wpe", ["hira_embedding_B", "hira_embedding_A"], [4, 4]);
    for (draft, want) in [(oft, table.dot(&blocks[0])), (hira, gained(&table, &gains.t()))] {
        assert_finds(
            &verify(&model, &draft.save(), with(&model, "wpe.weight", want.f32()).save()),
            &[],
        );
        draft.assert_gives(&model, [("wpe.weight", want)]);
    }
}

#[test]
fn a_module_that_adalora_emptied_is_left_alone_without_a_warning() {
    let model = Model::llama(2, DType::F32);
    let [kept, emptied] = [0, 1].map(|layer| format!("model.layers.{layer}.self_attn.v_proj"));
    let Case { mut draft, adapt, .. } = adalora(&kept, [7, HIDDEN]);
    draft.config["target_modules"] = json!(["v_proj"]);
    let warnings =
        |draft: &Draft| draft.fuse(&model).unwrap().report().unwrap().warnings().concat();
    assert!(warnings(&draft).contains("no factors for"));

    draft.config["rank_pattern"][format!("{emptied}.lora_E")] = json!(vec![false; 5]);
    for (role, shape) in [("A", [0, HIDDEN]), ("B", [7, 0]), ("E", [0, 1])] {
        draft.add(&format!("{emptied}.lora_{role}"), &shape);
    }
    let key = format!("{kept}.weight");
    draft.assert_gives(&model, [(&key, adapt(&model.get(&key)))]);
    assert_eq!(warnings(&draft), "");

    draft.tensors.retain(|key, _| key.starts_with(&emptied));
    assert_same(&draft.fuse(&model).unwrap(), &model.map());

    draft.add(&format!("{emptied}.lora_A"), &[0]);
    refused(draft.fuse(&model), lorafuse::ErrorKind::InvalidAdapter, &["ZeRO-3"]);
}

#[test]
fn adalora_is_saved_as_plain_lora() {
    let (model, case) = (model(SMALL, false), adalora(MODULE, SMALL));
    let (adapter, want) = (open(&case.draft).unwrap(), adapted(&case, &model, false));
    let norm = want.plus(-1.0, &model.get(KEY)).values.iter().map(|it| it * it).sum::<f64>().sqrt();
    assert!((adapter.update_norm(MODULE).unwrap().unwrap() / norm - 1.0).abs() < 1e-6);
    let output = Folder::new();
    let base = model.save();
    adapter.save(&output, Dialect::Peft, &saving_for(&base)).unwrap();
    assert_eq!(Adapter::open(&output).unwrap().info().methods(), [Method::Lora]);
    assert_rounded(fuse(&model.save(), &output).unwrap().get(KEY).unwrap(), &want);
}

#[test]
fn ln_tuning_replaces_the_parameters_of_its_norms() {
    let keys = ["ln.weight", "ln.bias", "other.scale"];
    let model = Model::with(&keys.map(|key| (key, &[5][..])), json!({}));
    let mut draft = draft("LN_TUNING", json!({"target_modules": ["ln", "other"]}));
    let saved = keys.map(|key| (key, draft.add(&key.replace('.', ".ln_tuning_layers."), &[5])));
    draft.assert_gives(&model, saved.clone());
    let half =
        fuse_with(&model.save(), Fusion::new().adapter(&open(&draft).unwrap(), 0.5)).unwrap();
    assert_rounded(
        half.get("ln.bias").unwrap(),
        &times(0.5, &model.get("ln.bias").plus(1.0, &saved[1].1)),
    );
    draft.add("other.ln_tuning_layers.bias", &[5]);
    refused(draft.fuse(&model), lorafuse::ErrorKind::Mismatch, &["other.bias"]);
}

#[test]
fn a_residual_base_takes_pissa_and_olora_as_plain_lora_if_the_start_is_ignored() {
    let model = model(SMALL, false);
    for Case { draft, .. } in [pissa(MODULE, SMALL), olora(MODULE, SMALL)] {
        let warnings = open(&draft).unwrap().info().warnings().concat();
        assert!(warnings.contains(r#"ignore_config_field("init_lora_weights")"#), "{warnings}");
        let options = ReadOptions::new().ignore_config_field("init_lora_weights");
        let adapter = Adapter::open_with(draft.save(), &options).unwrap();
        let [b, a] =
            ["B", "A"].map(|it| Nd::of(&draft.tensors[&format!("{MODULE}.lora_{it}.weight")]));
        let got = fuse_with(&model.save(), Fusion::new().adapter(&adapter, 1.0)).unwrap();
        model.assert_fused(&got, &[model.updated(KEY, &b.dot(&a))].into());
    }
}

#[test]
fn an_adapter_from_before_training_gets_a_warning() {
    let fill = |draft: &mut Draft, role: &str, value: fn(usize) -> f64| {
        let tensor = draft.tensors.get_mut(&format!("w.{role}")).unwrap();
        let values = (0..tensor.shape().iter().product()).map(value).collect();
        *tensor = Nd { shape: tensor.shape().into(), values }.f32();
    };
    let (mut gains, mut pairs) = (boft("w", SMALL, 2, 4), hra("w", 48, false));
    fill(&mut gains.draft, "boft_R", |_| 0.0);
    pairs.draft.config["r"] = 2.into();
    pairs.draft.add("w.hra_u", &[48, 2]);
    let zero: fn(usize) -> f64 = |_| 0.0;
    for (Case { mut draft, name, .. }, role, value) in [
        (adalora("w", SMALL), "lora_E", zero),
        (oft("w", 48, 4, json!({}), NEUMANN), "oft_R.weight", zero),
        (gains, "boft_s", |_| 1.0),
        (vera("w", SMALL), "vera_lambda_b", zero),
        (pairs, "hra_u", |at| (at / 2) as f64),
        (miss("w", SMALL, json!(true)), "miss_block", zero),
        (hira("w", SMALL), "hira_B", zero),
    ] {
        let warns =
            |draft: &Draft| open(draft).unwrap().info().warnings().concat().contains("untrained");
        assert!(!warns(&draft), "{name}");
        fill(&mut draft, role, value);
        assert!(warns(&draft), "{name}");
    }
}
