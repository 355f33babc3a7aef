//! llama.cpp's adapters, read and written.

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Checkpoint, Dialect, Fusion, Result, SaveOptions};

use super::*;
use crate::methods::cases;

fn empty(architecture: &str, alpha: f32) -> Gguf {
    let mut file = Gguf::new(architecture, &[]);
    file.set("general.type", text("adapter")).set("adapter.type", text("lora"));
    file.set("adapter.lora.alpha", (6, alpha.to_le_bytes().into()));
    file
}

/// Factors of rank 2 for two of [`llama`]'s tensors. One factor is quantized.
fn adapter(alpha: f32) -> Gguf {
    let (mut file, mut random) = (empty("llama", alpha), Random(5));
    let quantized = Stored::q8_0(&random.array(&[2, WIDTH], 1.0));
    file.tensors.insert("blk.1.attn_k.weight.lora_a".into(), quantized);
    file.add("blk.1.attn_k.weight.lora_b", &random.array(&[16, 2], 1.0));
    file.add("token_embd.weight.lora_a", &random.array(&[TOKENS, 2], 1.0));
    file.add("token_embd.weight.lora_b", &random.array(&[WIDTH, 2], 1.0));
    file
}

/// The model that llama.cpp computes with an adapter. A tied head stays as it was.
fn applied(base: &Gguf, adapter: &Gguf) -> Gguf {
    let alpha =
        f32::from_le_bytes(adapter.metadata["adapter.lora.alpha"].1[..].try_into().unwrap());
    let mut model = base.clone();
    for key in adapter.tensors.keys().filter_map(|name| name.strip_suffix(".lora_a")) {
        let [a, b] = ["a", "b"].map(|role| adapter.get(&format!("{key}.lora_{role}")));
        let scale = if alpha == 0.0 { 1.0 } else { f64::from(alpha) / b.cols() as f64 };
        let is_table = key == "token_embd.weight";
        model.add(
            key,
            &base.get(key).plus(scale, &if is_table { a.dot(&b.t()) } else { b.dot(&a) }),
        );
        if is_table {
            model.add("output.weight", &base.get(key));
        }
    }
    model
}

fn open(file: &Gguf) -> Result<Adapter> {
    Adapter::open(file.save(&Folder::new(), "tuned.gguf"))
}

fn save(adapter: &Adapter, base: &Gguf) -> Result<Gguf> {
    let folder = Folder::new();
    let options = SaveOptions::new().base(&Checkpoint::open(base.save(&folder, "base.gguf"))?);
    adapter.save(folder.join("a.gguf"), Dialect::Gguf, &options)?;
    Ok(Gguf::read(folder.join("a.gguf")))
}

#[test]
fn a_gguf_adapter_fuses_into_gguf_and_safetensors_alike() {
    let (model, base) = (llama(), converted(&llama().tensors));
    for file in [adapter(5.0), adapter(0.0)] {
        let fusion = Fusion::new().adapter(&open(&file).unwrap(), 1.0);
        let want = applied(&base, &file);
        assert_same_values(&base.fuse_with(fusion.clone()).unwrap().0, &want);
        assert_same_values(&converted(fuse_with(&model.save(), fusion).unwrap().iter()), &want);
    }
}

#[test]
fn what_would_be_wrong_with_a_gguf_adapter_is_refused() {
    let qwen = open(adapter(4.0).set("general.architecture", text("qwen2"))).unwrap();
    let fusion = Fusion::new().adapter(&qwen, 1.0);
    refused(converted(&llama().tensors).fuse_with(fusion.clone()), Mismatch, &["qwen2", "llama"]);
    refused(fuse_with(&llama().save(), fusion), Mismatch, &["qwen2", "llama"]);

    let activated = "adapter.alora.invocation_tokens";
    refused(open(adapter(4.0).set(activated, array([count(1)]))), Unsupported, &[activated]);
    refused(open(&adapter(f32::NAN)), InvalidAdapter, &["finite"]);
    let norm = Random(1).array(&[WIDTH], 1.0);
    refused(open(adapter(4.0).add("output_norm.weight", &norm)), Unsupported, &["output_norm"]);
    refused(open(adapter(4.0).add("output.weight.lora_a", &norm)), InvalidAdapter, &["only one"]);
    refused(open(&converted(&llama().tensors)), InvalidAdapter, &["wrong way round"]);

    let own = open(&adapter(4.0)).unwrap();
    let saved = own.save(Folder::new().join("peft"), Dialect::Peft, &SaveOptions::new());
    refused(saved, Unsupported, &["order of rows"]);
    refused(own.layer(K), Unsupported, &["order of rows"]);
}

#[test]
fn a_saved_blend_has_the_scales_of_rslora_and_of_patterns() {
    let mut draft = lora();
    draft.config =
        merged(draft.config, json!({"use_rslora": true, "alpha_pattern": {"k_proj": 7}}));
    draft.embedding(EMBEDDING, [TOKENS, WIDTH]);
    let mut other = Draft::mlx("lora");
    other.linear(Q, [WIDTH, WIDTH]);
    let [one, other] = [draft, other].map(|draft| Adapter::open(draft.save()).unwrap());
    let blend = Adapter::blend(&[(&one, 1.0), (&other, -0.5)]).unwrap();

    let base = converted(&llama().tensors);
    let want = fuse_with(&llama().save(), Fusion::new().adapter(&blend, 1.0)).unwrap();
    assert_same_values(&applied(&base, &save(&blend, &base).unwrap()), &converted(want.iter()));
}

#[test]
fn stacks_of_experts_are_read_and_written() {
    let (mut base, mut random) = (Gguf::new("qwen3moe", &[]), Random(6));
    for (name, shape) in [("gate", [3, 5, 4]), ("up", [3, 5, 4]), ("down", [3, 4, 5])] {
        base.add(&format!("blk.0.ffn_{name}_exps.weight"), &random.array(&shape, 1.0));
    }
    let mut draft = Draft::peft(json!({}));
    draft.linear("model.layers.0.mlp.experts.2.down_proj", [4, 5]);
    let saved = save(&Adapter::open(draft.save()).unwrap(), &base).unwrap();
    assert_eq!(saved.tensors["blk.0.ffn_down_exps.weight.lora_a"].shape, [3, 2, 5]);
    let (fused, _) = base.fuse_with(Fusion::new().adapter(&open(&saved).unwrap(), 1.0)).unwrap();
    assert_same_values(&fused, &base.fuse(draft.save()).unwrap().0);
}

#[test]
fn what_llama_cpp_would_apply_otherwise_is_not_saved() {
    let (mut dora, mut head) = (Draft::peft(json!({"use_dora": true})), lora());
    dora.linear(Q, [WIDTH, WIDTH]);
    dora.add(&format!("{Q}.lora_magnitude_vector"), &[WIDTH]);
    head.linear("lm_head", [TOKENS, WIDTH]);
    let (mut shared, mut whole) = (Draft::mlx("lora"), lora());
    shared.embedding(EMBEDDING, [TOKENS, WIDTH]);
    whole.add("model.layers.0.input_layernorm.weight", &[WIDTH]);
    let base = converted(&llama().tensors);
    for (draft, why) in [(dora, "DoRA"), (head, "tied"), (shared, "tied"), (whole, "whole tensor")]
    {
        refused(save(&Adapter::open(draft.save()).unwrap(), &base), Unsupported, &[why]);
    }
    let plain = Adapter::open(lora().save()).unwrap();
    let saved = plain.save(Folder::new().join("a.gguf"), Dialect::Gguf, &SaveOptions::new());
    refused(saved, InvalidArgument, &["GGUF file"]);
}

#[test]
fn other_methods_are_saved_if_they_only_add_a_product() {
    let base = converted(&llama().tensors);
    let mut saved = Vec::new();
    for case in cases::streamed(K, [16, WIDTH]) {
        let folder = cases::save(&case.draft);
        match save(&Adapter::open(&folder).unwrap(), &base) {
            Ok(file) => {
                assert_same_values(&applied(&base, &file), &base.fuse(&folder).unwrap().0);
                saved.push(case.name);
            }
            refusal => drop(refused(refusal.map(drop), Unsupported, &[case.name, "fuse"])),
        }
    }
    assert_eq!(saved, ["AdaLoRA", "VeRA", "MiSS"]);
}

#[test]
fn an_adapter_is_cut_to_a_rank_on_its_way_to_gguf() {
    let (module, base, folder) =
        ("model.layers.1.self_attn.k_proj", converted(&llama().tensors), Folder::new());
    let svd = Random(6).with_spectrum([16, WIDTH], &[2.0, 1.0, 0.5]);
    let lora = |b, a, rank| Lora { factors: [(module.into(), (b, a))].into(), rank, scale: 1.0 };
    let first = lora(
        Nd::from_fn(16, 1, |row, _| svd.0.at(row, 0)),
        Nd::from_fn(1, WIDTH, |_, col| svd.1.at(0, col)),
        1,
    );
    let expected = applied(&base, &save(&Adapter::open(first.peft()).unwrap(), &base).unwrap());

    let checkpoint = Checkpoint::open(base.save(&folder, "base.gguf")).unwrap();
    let options = SaveOptions::new().base(&checkpoint).rank(lorafuse::Rank::Fixed(1));
    let adapter = Adapter::open(lora(svd.0, svd.1, 3).peft()).unwrap();
    let report = adapter.save(folder.join("a.gguf"), Dialect::Gguf, &options).unwrap();
    assert!(report.rank() == 1 && (report.kept().unwrap() - 4.0 / 5.25).abs() < 1e-6);
    let (found, key) = (applied(&base, &Gguf::read(folder.join("a.gguf"))), "blk.1.attn_k.weight");
    assert!(found.get(key).distance(&expected.get(key)) < 1e-6);
}

#[test]
fn a_blend_whose_names_need_a_base_gets_a_remedy_on_its_way_to_gguf() {
    let (folder, mut draft) = (Folder::new(), Draft::mlx("lora"));
    draft.add("model.embed_tokens.lora_a", &[TOKENS, 2]);
    draft.add("model.embed_tokens.lora_b", &[2, WIDTH]);
    let lora = Lora::new([("model.layers.1.self_attn.k_proj", [16, WIDTH])], 2, 1);
    let [first, second] = [lora.peft(), draft.save()].map(|it| Adapter::open(it).unwrap());
    let mut base = converted(&llama().tensors);
    base.tensors.retain(|name, _| name != "output.weight");
    let base = Checkpoint::open(base.save(&folder, "base.gguf")).unwrap();
    let blend = Adapter::blend(&[(&first, 1.0), (&second, 1.0)]).unwrap();
    let save = |options: SaveOptions| {
        blend.save(folder.join("a.gguf"), Dialect::Gguf, &options.base(&base))
    };
    refused(save(SaveOptions::new()), Unsupported, &["tied"]);
    refused(
        save(SaveOptions::new().rank(lorafuse::Rank::Fixed(1))),
        Unsupported,
        &["for PEFT first"],
    );
}
