//! Image models and their adapters, on the hub and in `inspect`.

use serde_json::json;

use super::*;
use crate::diffusion::{Net, flux, flux_original, flux_pipeline};
use crate::support::snapshot;

fn desk_and_hub() -> (Desk, MockHub) {
    let (desk, (base, _), lora, mut adapter) =
        (Desk::new(), flux_pipeline(), Folder::new(), Net::new(5));
    desk.put("pipeline", &base);
    base.write("flux1.safetensors", flux_original().bytes());
    base.write("transformer/diffusion_pytorch_model.fp16.safetensors", flux().bytes());
    base.write("text_encoder/pytorch_model.bin", "unread");
    adapter.kohya("lora_unet_double_blocks_0_img_attn_proj", &[32, 32]);
    adapter.metadata["ss_tag_frequency"] = json!({"1_ohwx": {"ohwx": 1}}).to_string().into();
    lora.write("pytorch_lora_weights.safetensors", adapter.bytes());
    lora.write("steps/style.safetensors", adapter.bytes());
    (desk, MockHub::start([("org/base", Repo::of(&base)), ("org/adapter", Repo::of(&lora))]))
}

#[test]
fn one_copy_of_each_component_is_fetched_and_then_serves_offline() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, "check --model org/base --adapter org/adapter").says(&[]);
    assert!(
        !hub.take_downloads().iter().any(|it| it.contains("base") && it.ends_with(".safetensors"))
    );
    run(&desk, &hub, FUSE).says(&[]);
    let mut weights = hub.take_downloads();
    weights.retain(|name| !name.ends_with(".json"));
    let wanted = [
        "org/base/text_encoder/model.safetensors",
        "org/base/transformer/diffusion_pytorch_model.safetensors",
    ];
    assert_eq!(weights, wanted);
    desk.run("fuse --model pipeline --adapter org/adapter --output local").says(&[]);
    let [out, local] = ["out", "local"].map(|name| snapshot(desk.folder.join(name)));
    assert!(out.keys().eq(local.keys()));
    desk.run("verify --model org/base --adapter org/adapter --fused local").says(&[]);
}

#[test]
fn an_id_may_name_one_safetensors_file() {
    let (desk, hub) = desk_and_hub();
    let inputs =
        "--model org/base:flux1.safetensors --adapter org/adapter:steps/style.safetensors:0.5";
    run(&desk, &hub, &format!("fuse {inputs} --output out.safetensors")).says(&[]);
    assert_eq!(
        hub.take_downloads(),
        ["org/adapter/steps/style.safetensors", "org/base/flux1.safetensors"]
    );
    desk.run(&format!("verify {inputs} --fused out.safetensors")).says(&[]);
    desk.run("inspect out.safetensors").says(&["FLUX.1", "style.safetensors at the scale 0.5"]);
    run(&desk, &hub, "inspect org/base:flux2.safetensors").ends(1, &["flux1.safetensors"]);
}

#[test]
fn inspect_names_the_family_the_components_and_the_trigger() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, "inspect org/base").says(&["FLUX.1", "transformer, text_encoder"]);
    run(&desk, &hub, "inspect org/adapter").says(&[
        "kohya LoRA",
        "FLUX.1",
        "ohwx",
        "img_attn_proj (1)",
    ]);
    let (model, adapter) =
        (desk.run("inspect pipeline --json").json(), desk.run("inspect org/adapter --json").json());
    assert_eq!(
        json!([model["family"], model["components"]]),
        json!(["FLUX.1", ["transformer", "text_encoder"]])
    );
    let facts = ["dialect", "scale_source", "components", "trigger_words"]
        .map(|it| &adapter["adapter"][it]);
    assert_eq!(json!(facts), json!(["kohya", "tensors", ["denoiser"], ["ohwx"]]));
}

#[test]
fn a_pipeline_is_not_uploaded() {
    let (desk, hub) = desk_and_hub();
    run(&desk, &hub, &format!("{FUSE} --upload-repo org/new")).ends(2, &["pipeline", "hf upload"]);
    assert!(!desk.folder.join("out").exists());
}
