//! Pipelines, components and single files.

use std::fs;

use lorafuse::ErrorKind::{Destination, InvalidCheckpoint, NotFound, Unsupported};
use lorafuse::{DType, Inputs, ModelInfo, Opened, QuantizedFormat, Source};

use super::*;

const WEIGHTS: &str = "transformer/diffusion_pytorch_model.safetensors";

fn adapter() -> (Net, Nd) {
    let mut adapter = Net::new(5);
    let update = adapter.kohya("lora_unet_final_layer_linear", &[4, D]);
    (adapter, update)
}

fn files(folder: impl AsRef<Path>) -> Vec<String> {
    snapshot(folder).into_keys().collect()
}

/// Fuses, checks the values, and returns the folder that holds the result `out`, and the warnings.
fn check(base: impl AsRef<Path>, model: &Net, key: &str) -> (Folder, String) {
    let ((adapter, update), folder) = (adapter(), Folder::new());
    let (fusion, _file) = fusion(&adapter, 1.0).unwrap();
    // The second run replaces the first one's result.
    export(&base, fusion.clone(), &folder.join("out")).unwrap();
    let report = export(&base, fusion.clone(), &folder.join("out")).unwrap();
    model.assert_updated(&fused_with(base, fusion).unwrap(), &[(key, update)]);
    (folder, report.warnings().concat())
}

fn shard(folder: &Folder, net: &Net, index: &str, name: impl Fn(usize) -> String) {
    let number = |key: &str| 1 + usize::from(key.starts_with("proj_out"));
    let (tensors, inner) = (net.tensors(), Path::new(index).parent().unwrap());
    for at in [1, 2] {
        let own = tensors.iter().filter(|(key, _)| number(key) == at);
        folder.write(
            inner.join(name(at)).to_str().unwrap(),
            safetensors(own, json!({"format": "pt"})),
        );
    }
    let map: BTreeMap<_, _> = tensors.keys().map(|key| (key, name(number(key)))).collect();
    folder.write(index, json!({"weight_map": map}).to_string());
}

#[test]
fn a_pipeline_keeps_its_files_and_no_unfused_copy() {
    let (folder, base) = flux_pipeline();
    folder.write("README.md", "A card").write("tokenizer/vocab.json", "{}");
    let kept = snapshot(&folder);
    let copies = [
        "flux1-dev.safetensors",
        "flux1-dev.sft",
        "transformer/diffusion_pytorch_model.fp16.safetensors",
        "transformer/diffusion_pytorch_model.bin",
        "text_encoder/pytorch_model.bin.index.fp16.json",
        "spare/diffusion_pytorch_model.safetensors",
    ];
    copies.iter().for_each(|name| _ = folder.write(name, flux().bytes()));
    let (out, warnings) = check(&folder, &base, "transformer.proj_out.weight");
    let written = snapshot(out.join("out"));
    assert!(written.keys().eq(kept.keys()));
    assert!(kept.iter().all(|(name, bytes)| (name == WEIGHTS) != (written[name] == *bytes)));
    assert!(copies.iter().all(|name| warnings.contains(name)), "{warnings}");

    let info = ModelInfo::of(&Checkpoint::open(out.join("out")).unwrap());
    assert_eq!(
        (info.family(), info.components()),
        (Some("FLUX.1"), &["transformer".into(), "text_encoder".into()][..])
    );
    assert_eq!(info.fused_adapters().count(), 1);
}

#[test]
fn one_variant_is_taken_from_every_component_that_has_it() {
    let (folder, base) = flux_pipeline();
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    let name = |at| format!("diffusion_pytorch_model.fp16-0000{at}-of-00002.safetensors");
    shard(
        &folder,
        &flux(),
        "transformer/diffusion_pytorch_model.safetensors.index.fp16.json",
        name,
    );
    folder.write("text_encoder/model.fp16.safetensors", clip().bytes());
    let (out, _) = check(&folder, &base, "transformer.proj_out.weight");
    let mut wanted = files(&folder);
    wanted.retain(|name| name != "text_encoder/model.safetensors");
    assert_eq!(files(out.join("out")), wanted);

    let (out, _) = check(folder.join("transformer"), &flux(), "proj_out.weight");
    assert_eq!(files(out.join("out")), files(folder.join("transformer")));

    fs::remove_file(folder.join(&format!("transformer/{}", name(1)))).unwrap();
    refused(fused(&folder, &adapter().0), NotFound, &[&name(1)]);
    let missing = ModelInfo::of(&Checkpoint::open(&folder).unwrap()).missing_shards().to_vec();
    assert_eq!(missing, [format!("transformer/{}", name(1))]);
    fs::remove_file(folder.join("transformer/diffusion_pytorch_model.safetensors.index.fp16.json"))
        .unwrap();
    refused(Checkpoint::open(&folder), InvalidCheckpoint, &[&name(2), "index"]);
}

#[test]
fn a_component_with_several_copies_gives_one() {
    let (folder, _) = flux_pipeline();
    let variant = "transformer/diffusion_pytorch_model.fp16.safetensors";
    folder.write(variant, flux_original().bytes());
    let (out, warnings) = check(folder.join("transformer"), &flux(), "proj_out.weight");
    assert_eq!(files(out.join("out")), ["config.json", "diffusion_pytorch_model.safetensors"]);
    assert!(warnings.contains("fp16"), "{warnings}");
    let (out, _) = check(folder.join(variant), &flux_original(), "final_layer.linear.weight");
    assert!(out.join("out").is_file());
}

#[test]
fn a_component_in_pytorchs_format_becomes_safetensors() {
    let (folder, base) = flux_pipeline();
    let wanted = files(&folder);
    for (net, old, new) in [
        (flux(), WEIGHTS, "transformer/diffusion_pytorch_model.bin"),
        (clip(), "text_encoder/model.safetensors", "text_encoder/pytorch_model.bin"),
    ] {
        let model = Model { tensors: net.tensors(), config: json!({}) };
        fs::remove_file(folder.join(old)).unwrap();
        fs::copy(
            torch::single(&model, torch::Format::Zip).join("pytorch_model.bin"),
            folder.join(new),
        )
        .unwrap();
    }
    assert_eq!(files(check(&folder, &base, "transformer.proj_out.weight").0.join("out")), wanted);
}

#[test]
fn a_new_type_reaches_each_components_config() {
    let ((folder, _), out) = (flux_pipeline(), Folder::new());
    let (fusion, _file) = fusion(&adapter().0, 1.0).unwrap();
    export(&folder, fusion.clone().dtype(DType::F16), &out.join("out")).unwrap();
    assert_eq!(read_json(out.join("out/text_encoder/config.json"))["dtype"], "float16");
    assert_eq!(files(out.join("out")), files(&folder));
    refused(
        fused_with(&folder, fusion.quantize(QuantizedFormat::Fp8)),
        Unsupported,
        &["language models"],
    );
}

#[test]
fn a_single_file_keeps_its_header_but_for_its_hash() {
    let mut base = flux_original().within("model.diffusion_model");
    base.add("model_ema.diffusion_modelimg_inweight", &[2, 2]);
    base.metadata = json!({"modelspec.title": "Tiny", "modelspec.hash_sha256": "0x12"});
    let (out, warnings) =
        check(base.file(), &base, "model.diffusion_model.final_layer.linear.weight");
    assert!(warnings.contains("model_ema"), "{warnings}");
    let bytes = fs::read(out.join("out")).unwrap();
    let (_, header) = ::safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let metadata = header.metadata().as_ref().unwrap();
    assert!(
        metadata["modelspec.title"] == "Tiny" && !metadata.contains_key("modelspec.hash_sha256")
    );
}

#[test]
fn a_single_file_replaces_only_another_model() {
    let (base, (fusion, adapter)) = (flux().file(), fusion(&adapter().0, 1.0).unwrap());
    refused(export(&base, fusion.clone(), base.as_ref()), Destination, &["input"]);
    let other = File::of(fs::read(&adapter).unwrap());
    refused(export(&base, fusion.clone(), other.as_ref()), Destination, &["never replaced"]);
    assert!(export(&base, fusion, flux_original().file().as_ref()).is_ok());
    refused(Checkpoint::open(&adapter), InvalidCheckpoint, &["wrong way round"]);
}

#[test]
fn diffusers_folder_is_an_adapter_and_a_tokenizer_in_it_is_refused() {
    let (folder, (pipeline, _)) = (Folder::new(), flux_pipeline());
    folder.write("pytorch_lora_weights.safetensors", adapter().0.bytes());
    folder.write("checkpoint-5/pytorch_lora_weights.safetensors", "");
    let fuse = || fused_with(&pipeline, Fusion::new().adapter(&Adapter::open(&folder)?, 1.0));
    assert!(fuse().is_ok());
    folder.write("generation_config.json", r#"{"eos_token_id": 2}"#);
    refused(fuse(), Unsupported, &["generation_config.json", "no place"]);
}

#[test]
fn the_older_name_of_a_variants_index_is_read() {
    let (folder, base) = flux_pipeline();
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    let index = "transformer/diffusion_pytorch_model.safetensors.fp16.index.json";
    shard(&folder, &flux(), index, |at| {
        format!("diffusion_pytorch_model-0000{at}-of-00002.fp16.safetensors")
    });
    let (out, _) = check(&folder, &base, "transformer.proj_out.weight");
    assert_eq!(files(out.join("out")), files(&folder));
}

#[test]
fn a_files_name_does_not_mislead() {
    let folder = Folder::new();
    folder.write("best-of-both.safetensors", flux().bytes());
    folder.write("flux-00001-of-00002.safetensors", flux().bytes());
    check(folder.join("best-of-both.safetensors"), &flux(), "proj_out.weight");
    assert!(Checkpoint::open(folder.join("flux-00001-of-00002.safetensors")).is_err());

    folder.write("modelshoot.safetensors", adapter().0.bytes());
    let opened = Inputs::new().open(&Source::parse(folder.join("modelshoot.safetensors")).unwrap());
    assert!(matches!(opened, Ok(Opened::Adapter(_))));
    // An adapter that tunes only norms has no factors.
    folder.write("adapter_model.safetensors", clip().bytes());
    assert!(Checkpoint::open(folder.join("adapter_model.safetensors")).is_err());
}

#[test]
fn a_language_models_variant_is_not_opened_without_its_config() {
    let (name, folder) = ("model.fp16.safetensors", Model::llama(1, DType::F32).tied().save());
    fs::rename(folder.join("model.safetensors"), folder.join(name)).unwrap();
    assert!(Checkpoint::open(&folder).is_ok() && Checkpoint::open(folder.join(name)).is_err());
    let (pipeline, _) = flux_pipeline();
    pipeline.write("text_encoder/model.fp16.safetensors", clip().bytes());
    assert!(Checkpoint::open(pipeline.join("text_encoder/model.fp16.safetensors")).is_ok());
}
