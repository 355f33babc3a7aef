//! From an adapter's names to the base's, in both directions.

use lorafuse::ErrorKind::Mismatch;
use lorafuse::ReadOptions;

use super::*;

#[test]
fn a_joined_adapter_is_cut_over_a_split_base() {
    let ((folder, base), mut adapter) = (flux_pipeline(), Net::new(5));
    let qkv = adapter.kohya("lora_unet_double_blocks_0_img_attn_qkv", &[3 * D, D]);
    let linear1 = adapter.kohya("lora_unet_single_blocks_0_linear1", &[7 * D, D]);
    let bias = adapter.add("lora_unet_single_blocks_0_linear1.diff_b", &[7 * D]);
    let last = adapter.kohya("lora_unet_final_layer_adaLN_modulation_1", &[2 * D, D]);
    let last_bias = adapter.add("lora_unet_final_layer_adaLN_modulation_1.diff_b", &[2 * D]);
    let head = adapter.kohya("lora_unet_final_layer_linear", &[4, D]);
    let text = adapter.kohya("lora_te1_text_model_encoder_layers_0_mlp_fc1", &[10, 6]);
    let updates = [
        ("transformer.transformer_blocks.0.attn.to_q.weight", rows(&qkv, 0, D)),
        ("transformer.transformer_blocks.0.attn.to_k.weight", rows(&qkv, D, D)),
        ("transformer.transformer_blocks.0.attn.to_v.weight", rows(&qkv, 2 * D, D)),
        ("transformer.single_transformer_blocks.0.attn.to_q.weight", rows(&linear1, 0, D)),
        ("transformer.single_transformer_blocks.0.attn.to_k.weight", rows(&linear1, D, D)),
        ("transformer.single_transformer_blocks.0.attn.to_v.weight", rows(&linear1, 2 * D, D)),
        ("transformer.single_transformer_blocks.0.proj_mlp.weight", rows(&linear1, 3 * D, 4 * D)),
        ("transformer.single_transformer_blocks.0.attn.to_q.bias", rows(&bias, 0, D)),
        ("transformer.single_transformer_blocks.0.attn.to_k.bias", rows(&bias, D, D)),
        ("transformer.single_transformer_blocks.0.attn.to_v.bias", rows(&bias, 2 * D, D)),
        ("transformer.single_transformer_blocks.0.proj_mlp.bias", rows(&bias, 3 * D, 4 * D)),
        ("transformer.norm_out.linear.weight", swapped(&last)),
        ("transformer.norm_out.linear.bias", swapped(&last_bias)),
        ("transformer.proj_out.weight", head),
        ("text_encoder.encoder.layers.0.mlp.fc1.weight", text),
    ];
    base.assert_updated(&fused(&folder, &adapter).unwrap(), &updates);
}

#[test]
fn a_split_adapter_lands_in_its_rows_of_a_joined_base() {
    let (base, mut adapter) = (flux_original().within("model.diffusion_model"), Net::new(5));
    let v = adapter.diffusers("transformer.transformer_blocks.0.attn.to_v", &[D, D]);
    let bias = adapter.add("transformer.transformer_blocks.0.attn.to_v.lora_B.bias", &[D]);
    let k = adapter.diffusers("transformer.single_transformer_blocks.0.attn.to_k", &[D, D]);
    let mlp = adapter.diffusers("transformer.single_transformer_blocks.0.proj_mlp", &[4 * D, D]);
    let inner = adapter.diffusers("transformer.single_transformer_blocks.0.proj_out", &[D, 5 * D]);
    let last = adapter.diffusers("transformer.norm_out.linear", &[2 * D, D]);
    let mut other = Net::new(6);
    let whole = other.add("diffusion_model.double_blocks.0.img_attn.qkv.diff_b", &[3 * D]);
    let updates = [
        ("model.diffusion_model.double_blocks.0.img_attn.qkv.weight", placed(&v, 2 * D, 3 * D)),
        ("model.diffusion_model.double_blocks.0.img_attn.qkv.bias", placed(&bias, 2 * D, 3 * D)),
        ("model.diffusion_model.double_blocks.0.img_attn.qkv.bias", scaled(&whole, -0.5)),
        ("model.diffusion_model.single_blocks.0.linear1.weight", placed(&k, D, 7 * D)),
        ("model.diffusion_model.single_blocks.0.linear1.weight", placed(&mlp, 3 * D, 7 * D)),
        ("model.diffusion_model.single_blocks.0.linear2.weight", inner),
        ("model.diffusion_model.final_layer.adaLN_modulation.1.weight", swapped(&last)),
    ];
    let ((fusion, _file), other) = (fusion(&adapter, 1.0).unwrap(), other.file());
    let fusion = fusion.adapter(&Adapter::open(&other).unwrap(), -0.5);
    base.assert_updated(&fused_with(base.file(), fusion).unwrap(), &updates);
}

/// A UNet with one layer in each level, whose last level has attention and whose first has none.
const UNET: [(&str, &str, &[usize]); 10] = [
    ("input_blocks.0.0", "conv_in", &[4, 2, 3, 3]),
    ("input_blocks.1.0.in_layers.2", "down_blocks.0.resnets.0.conv1", &[4, 4, 3, 3]),
    ("input_blocks.2.0.op", "down_blocks.0.downsamplers.0.conv", &[4, 4, 3, 3]),
    ("input_blocks.3.1.proj_in", "down_blocks.1.attentions.0.proj_in", &[4, 4, 1, 1]),
    (
        "middle_block.1.transformer_blocks.0.attn1.to_out.0",
        "mid_block.attentions.0.transformer_blocks.0.attn1.to_out.0",
        &[4, 4],
    ),
    ("middle_block.2.emb_layers.1", "mid_block.resnets.1.time_emb_proj", &[4, 6]),
    ("output_blocks.1.1.proj_in", "up_blocks.0.attentions.1.proj_in", &[4, 4, 1, 1]),
    ("output_blocks.1.2.conv", "up_blocks.0.upsamplers.0.conv", &[4, 4, 3, 3]),
    ("output_blocks.2.0.skip_connection", "up_blocks.1.resnets.0.conv_shortcut", &[4, 8, 1, 1]),
    ("output_blocks.3.1.conv", "up_blocks.1.upsamplers.0.conv", &[4, 4, 3, 3]),
];

pub fn unet(is_original: bool) -> Net {
    Net::new(4).layers(
        &UNET.map(|(original, own, shape)| (if is_original { original } else { own }, shape)),
    )
}

#[test]
fn a_unets_blocks_are_counted_in_the_base() {
    for is_original in [true, false] {
        let (base, mut adapter, mut updates) = (unet(is_original), Net::new(5), Vec::new());
        for (original, diffusers, shape) in UNET {
            let (own, other) =
                if is_original { (original, diffusers) } else { (diffusers, original) };
            let update = adapter.kohya(&format!("lora_unet_{}", other.replace('.', "_")), shape);
            updates.push((format!("{own}.weight"), update));
        }
        let updates: Vec<_> =
            updates.iter().map(|(key, update)| (&**key, update.clone())).collect();
        base.assert_updated(&fused(base.file(), &adapter).unwrap(), &updates);
    }
}

#[test]
fn a_linear_layer_and_a_pointwise_convolution_take_each_others_factors() {
    let (base, mut adapter) = (unet(false), Net::new(5));
    let (convolution, linear) = (UNET[3].1, UNET[4].1);
    let one = adapter.diffusers(&format!("unet.{convolution}"), &[4, 4]);
    let other = adapter.diffusers(&format!("unet.{linear}"), &[4, 4, 1, 1]);
    let keys = [convolution, linear].map(|module| format!("{module}.weight"));
    base.assert_updated(
        &fused(base.file(), &adapter).unwrap(),
        &[(&keys[0], one), (&keys[1], other)],
    );
}

#[test]
fn open_clip_takes_transformers_names() {
    let mut text = Net::new(6).layers(&[("transformer.resblocks.0.mlp.c_proj", &[6, 10])]);
    text.add("transformer.resblocks.0.attn.in_proj_weight", &[18, 6]);
    text.add("text_projection", &[6, 6]);
    let base = unet(true)
        .within("model.diffusion_model")
        .and(&text.within("conditioner.embedders.1.model"));
    let mut adapter = Net::new(5);
    let k = adapter.kohya("lora_te2_text_model_encoder_layers_0_self_attn_k_proj", &[6, 6]);
    let mlp = adapter.kohya("lora_te2_text_model_encoder_layers_0_mlp_fc2", &[6, 10]);
    let projection = adapter.kohya("lora_te2_text_projection", &[6, 6]);
    let sd2 =
        unet(true).within("model.diffusion_model").and(&text.within("cond_stage_model.model"));
    let mut comfy = Net::new(7);
    let update = comfy.kohya("text_encoders.clip_h.transformer.text_projection", &[6, 6]);
    let update = [("cond_stage_model.model.text_projection", update.t())];
    sd2.assert_updated(&fused(sd2.file(), &comfy).unwrap(), &update);
    let updates = [
        (
            "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight",
            placed(&k, 6, 18),
        ),
        ("conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_proj.weight", mlp),
        ("conditioner.embedders.1.model.text_projection", projection.t()),
    ];
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &updates);
}

#[test]
fn sd3_swaps_the_context_modulation_of_its_last_block_only() {
    let base = Net::new(1).layers(&[
        ("y_embedder.mlp.0", &[4, 4]),
        ("joint_blocks.0.x_block.attn.qkv", &[12, 4]),
        ("joint_blocks.2.context_block.adaLN_modulation.1", &[24, 4]),
        ("joint_blocks.10.context_block.adaLN_modulation.1", &[8, 4]),
    ]);
    let mut adapter = Net::new(5);
    let inner =
        adapter.kohya("lora_transformer_transformer_blocks_2_norm1_context_linear", &[24, 4]);
    let last =
        adapter.kohya("lora_transformer_transformer_blocks_10_norm1_context_linear", &[8, 4]);
    let updates = [
        ("joint_blocks.2.context_block.adaLN_modulation.1.weight", inner),
        ("joint_blocks.10.context_block.adaLN_modulation.1.weight", swapped(&last)),
    ];
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &updates);
}

#[test]
fn the_keys_of_older_diffusers_are_read() {
    let attention = "mid_block.attentions.0.transformer_blocks.0.attn1";
    let base = unet(false).within("unet").and(&clip().within("text_encoder"));
    let folder = pipeline(&[
        ("unet", "UNet2DConditionModel", &unet(false)),
        ("text_encoder", "CLIPTextModel", &clip()),
    ]);
    let (mut adapter, roles) = (Net::new(5), ["down.weight", "up.weight"]);
    let updates = [
        (
            &*format!("unet.{attention}.to_out.0.weight"),
            adapter.factors(&format!("{attention}.processor.to_out_lora"), roles, &[4, 4]),
        ),
        ("unet.conv_in.weight", adapter.factors("unet.conv_in.lora", roles, &[4, 2, 3, 3])),
        (
            "text_encoder.encoder.layers.0.mlp.fc1.weight",
            adapter.factors(
                "text_encoder.text_model.encoder.layers.0.mlp.fc1.lora_linear_layer",
                roles,
                &[10, 6],
            ),
        ),
        (
            "text_encoder.encoder.layers.0.self_attn.q_proj.weight",
            adapter.factors(
                "text_encoder.text_model.encoder.layers.0.self_attn.to_q_lora",
                roles,
                &[6, 6],
            ),
        ),
    ];
    base.assert_updated(&fused(&folder, &adapter).unwrap(), &updates);
}

#[test]
fn a_model_of_no_known_family_takes_an_adapter_in_its_own_names() {
    let mut base = Net::new(1).layers(&[("layers.0.feed_forward.w_1", &[6, 4])]);
    base.add("layers.0.gate", &[1, 2, 4]);
    base.add("layers.0.norm.scale", &[4]);
    let mut adapter = Net::new(5);
    let updates = [
        (
            "layers.0.feed_forward.w_1.weight",
            adapter.kohya("lora_unet_layers_0_feed_forward_w_1", &[6, 4]),
        ),
        ("layers.0.gate", adapter.add("diffusion_model.layers.0.gate.diff", &[1, 2, 4])),
        ("layers.0.norm.scale", adapter.add("diffusion_model.layers.0.norm.diff", &[4])),
    ];
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &updates);
}

#[test]
fn a_relative_of_a_family_does_not_get_its_table() {
    let mut adapter = Net::new(5);
    adapter.kohya("lora_unet_double_blocks_0_img_attn_proj", &[D, D]);
    assert!(
        fused(pipeline(&[("transformer", "FluxTransformer2DModel", &flux())]), &adapter).is_ok()
    );
    let folder = pipeline(&[("transformer", "ChromaTransformer2DModel", &flux())]);
    refused(
        fused(folder, &adapter),
        Mismatch,
        &["double_blocks_0_img_attn_proj", "no such tensor"],
    );
}

#[test]
fn pefts_own_adapter_finds_its_component_and_the_original_names() {
    let mut draft = Draft::peft(json!({"target_modules": ["to_k"]}));
    let k = scaled(&draft.linear("transformer_blocks.0.attn.to_k", [D, D]), 1.5);
    let (adapter, (folder, base)) = (draft.save(), flux_pipeline());
    let fusion = Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0);
    let key = "transformer.transformer_blocks.0.attn.to_k.weight";
    base.assert_updated(&fused_with(&folder, fusion.clone()).unwrap(), &[(key, k.clone())]);
    let update = [("double_blocks.0.img_attn.qkv.weight", placed(&k, D, 3 * D))];
    flux_original().assert_updated(&fused_with(flux_original().file(), fusion).unwrap(), &update);
}

#[test]
fn two_denoisers_that_both_fit_need_a_choice() {
    let class = "FluxTransformer2DModel";
    let folder = pipeline(&[("transformer", class, &flux()), ("transformer_2", class, &flux())]);
    let base = flux().within("transformer").and(&flux().within("transformer_2"));
    for (prefix, module) in [
        ("lora_unet", "lora_unet_final_layer_linear"),
        ("transformer", "transformer.proj_out"),
        ("final_layer", "final_layer.linear"),
    ] {
        let mut adapter = Net::new(5);
        let update = adapter.kohya(module, &[4, D]);
        for name in ["transformer", "transformer_2"] {
            let to = if prefix == "final_layer" { format!("{name}.{prefix}") } else { name.into() };
            let remedy = format!("Fusion::rename({prefix:?}, {to:?})");
            refused(
                fused(&folder, &adapter),
                Mismatch,
                &["transformer and transformer_2", &remedy],
            );
            let (fusion, _file) = fusion(&adapter, 1.0).unwrap();
            let got = fused_with(&folder, fusion.rename(prefix, &to)).unwrap();
            base.assert_updated(&got, &[(&format!("{name}.proj_out.weight"), update.clone())]);
        }
    }
    let mut draft = Draft::peft(json!({}));
    draft.linear("transformer.proj_out", [4, D]);
    let adapter = draft.save();
    refused(
        fused_with(&folder, Fusion::new().adapter(&Adapter::open(&adapter).unwrap(), 1.0)),
        Mismatch,
        &["transformer and transformer_2"],
    );
}

#[test]
fn an_adapter_that_fits_in_part_is_refused() {
    let mut adapter = Net::new(5);
    adapter.kohya("lora_unet_double_blocks_0_img_attn_proj", &[D, D]);
    let mut with_text = adapter.clone();
    with_text.kohya("lora_te1_text_model_encoder_layers_0_mlp_fc1", &[10, 6]);
    refused(
        fused(flux().file(), &with_text),
        Mismatch,
        &["lora_te1_text_model", "only transformer"],
    );
    assert!(fused(flux_pipeline().0, &with_text).is_ok());

    let mut too_long = adapter.clone();
    too_long.kohya("lora_unet_double_blocks_0_img_attn_qkv", &[4 * D, D]);
    refused(fused(flux().file(), &too_long), Mismatch, &["img_attn_qkv", "[128, 32]", "[96, 32]"]);

    let mut twice = adapter.clone();
    twice.kohya("lora_transformer_transformer_blocks_0_attn_to_out_0", &[D, D]);
    refused(fused(flux().file(), &twice), Mismatch, &["would both be"]);

    let error =
        refused(fused(unet(true).file(), &adapter), Mismatch, &["for FLUX.1", "base is SD1.5"]);
    assert!(error.contains("double_blocks_0_img_attn_proj"));
}

#[test]
fn a_header_that_names_another_family_is_refused_unless_it_is_ignored() {
    let (mut adapter, field) = (Net::new(5), "modelspec.architecture");
    adapter.diffusers("transformer.transformer_blocks.0.attn.to_k", &[D, D]);
    adapter.metadata[field] = "flux-1-dev/lora".into();
    assert!(fused(flux().file(), &adapter).is_ok());
    adapter.metadata[field] = "qwen-image/lora".into();
    refused(fused(flux().file(), &adapter), Mismatch, &["for Qwen-Image", "is FLUX.1", field]);
    let (file, options) = (adapter.file(), ReadOptions::new().ignore_config_field(field));
    let ignoring = Adapter::open_with(&file, &options).unwrap();
    assert!(fused_with(flux().file(), Fusion::new().adapter(&ignoring, 1.0)).is_ok());
}

#[test]
fn a_header_that_names_another_unet_is_a_warning() {
    let (mut adapter, folder) = (Net::new(5), Folder::new());
    adapter.diffusers(&format!("unet.{}", UNET[4].1), &[4, 4]);
    for (architecture, is_other) in
        [("stable-diffusion-v2/lora", true), ("stable-diffusion-v1", false)]
    {
        adapter.metadata["modelspec.architecture"] = architecture.into();
        let (fusion, _file) = fusion(&adapter, 1.0).unwrap();
        let base = unet(false).file();
        let report = export(&base, fusion, &folder.join("out.safetensors")).unwrap();
        let is_told = |it: &String| it.contains("for SD2, and the base is SD1.5");
        assert_eq!(report.warnings().iter().any(is_told), is_other);
    }
}

#[test]
fn the_bases_own_names_may_begin_as_a_prefix_does() {
    let encoder = "text_encoders.gemma2_2b.transformer.model.q";
    for modules in [&["transformer.blocks.0.q"][..], &["model.diffusion_model.q", encoder]] {
        let (mut base, mut adapter) = (Net::new(1), Net::new(5));
        let keys = Vec::from_iter(modules.iter().map(|module| format!("{module}.weight")));
        keys.iter().for_each(|key| _ = base.add(key, &[6, 4]));
        let updates = modules.iter().map(|module| adapter.kohya(module, &[6, 4]));
        let updates = Vec::from_iter(keys.iter().map(String::as_str).zip(updates));
        base.assert_updated(&fused(base.file(), &adapter).unwrap(), &updates);
    }
}

#[test]
fn an_adapter_for_clip_alone_is_known_by_its_names() {
    let mut adapter = Net::new(5);
    let update = adapter.diffusers("text_encoder.text_model.encoder.layers.0.mlp.fc1", &[10, 6]);
    let (folder, _) = flux_pipeline();
    folder.write("text_encoder/config.json", r#"{"model_type": "clip_text_model"}"#);
    let got = fused(folder.join("text_encoder"), &adapter).unwrap();
    clip().assert_updated(&got, &[("encoder.layers.0.mlp.fc1.weight", update)]);
}

#[test]
fn underscores_that_fit_two_modules_are_refused_and_dots_are_not() {
    let base = Net::new(1).layers(&[("a.to_out.0", &[4, 4]), ("a.to_out_0", &[4, 4])]);
    let (mut underscored, mut dotted) = (Net::new(5), Net::new(5));
    underscored.kohya("lora_unet_a_to_out_0", &[4, 4]);
    refused(fused(base.file(), &underscored), Mismatch, &["a.to_out.0 or a.to_out_0"]);
    let update = dotted.kohya("diffusion_model.a.to_out_0", &[4, 4]);
    base.assert_updated(&fused(base.file(), &dotted).unwrap(), &[("a.to_out_0.weight", update)]);
}

#[test]
fn a_lone_text_encoder_takes_the_tensors_of_only_one() {
    let base = clip().within("text_model");
    let mut adapter = Net::new(5);
    let update = adapter.kohya("lora_te2_text_model_encoder_layers_0_mlp_fc1", &[10, 6]);
    let updates = [("text_model.encoder.layers.0.mlp.fc1.weight", update)];
    base.assert_updated(&fused(base.file(), &adapter).unwrap(), &updates);
    adapter.kohya("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", &[6, 6]);
    refused(fused(base.file(), &adapter), Mismatch, &["lora_te1", "lora_te2"]);
}

#[test]
fn a_misfit_names_as_much_of_both_families_as_is_known() {
    let q = "transformer.transformer_blocks.0.attn.to_q";
    for (module, inputs, mention) in [
        (q, 1536, "for SD3, and the base is FLUX.1"),
        (&format!("unet.{}", UNET[4].1), 4, "for a UNet, such as SD1.5's, and the base is FLUX.1"),
        (q, 5, "does not fit the base, which is FLUX.1"),
    ] {
        let mut adapter = Net::new(5);
        adapter.diffusers(module, &[4, inputs]);
        refused(fused(flux().file(), &adapter), Mismatch, &[mention, module]);
    }
}
