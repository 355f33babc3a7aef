//! Saving an adapter for kohya's loaders or for diffusers.

use lorafuse::ErrorKind::{InvalidArgument, Unsupported};
use lorafuse::{Dialect, SaveOptions};

use super::*;

fn save(parts: &[(&Net, f64)], base: Option<&Path>, to: Dialect, output: &Path) -> Result<Adapter> {
    let files: Vec<_> = parts.iter().map(|(net, _)| net.file()).collect();
    let opened = files.iter().map(Adapter::open).collect::<Result<Vec<_>>>()?;
    let blend = Adapter::blend(&Vec::from_iter(opened.iter().zip(parts.iter().map(|it| it.1))))?;
    let base = base.map(Checkpoint::open).transpose()?;
    blend.save(
        output,
        to,
        &base.iter().fold(SaveOptions::new().overwrite(true), |all, it| all.base(it)),
    )?;
    Adapter::open(output)
}

/// Saves a blend, asserts that it fuses as its parts do, and returns its modules.
fn converted(parts: &[(&Net, f64)], base: &Path, is_given: bool, to: Dialect) -> Vec<String> {
    let (folder, files) = (Folder::new(), Vec::from_iter(parts.iter().map(|(net, _)| net.file())));
    let saved = save(parts, is_given.then_some(base), to, &folder.join("out")).unwrap();
    assert_eq!((saved.info().dialect(), saved.info().warnings()), (Some(to), &[][..]));
    assert_eq!(folder.join("out").is_dir(), to == Dialect::Diffusers);
    let add = |all: Fusion, (file, part): (&File, &(&Net, f64))| {
        all.adapter(&Adapter::open(file).unwrap(), part.1)
    };
    let wanted = fused_with(base, files.iter().zip(parts).fold(Fusion::new(), add)).unwrap();
    for (key, got) in fused_with(base, Fusion::new().adapter(&saved, 1.0)).unwrap().iter() {
        assert_rounded(got, &Nd::of(wanted.get(key).unwrap()));
    }
    saved.info().targets().iter().map(|target| target.module().into()).collect()
}

#[test]
fn factors_are_cut_joined_and_swapped_into_the_other_tools_names() {
    let (mut kohya, mut diffusers, (folder, _)) = (Net::new(5), Net::new(6), flux_pipeline());
    kohya.kohya("lora_unet_double_blocks_0_img_attn_qkv", &[3 * D, D]);
    kohya.kohya("lora_unet_single_blocks_0_linear2", &[D, 5 * D]);
    kohya.kohya("lora_unet_final_layer_adaLN_modulation_1", &[2 * D, D]);
    kohya.kohya("lora_te1_text_model_encoder_layers_0_mlp_fc1", &[10, 6]);
    diffusers.diffusers("transformer.transformer_blocks.0.attn.to_v", &[D, D]);
    diffusers.diffusers("transformer.single_transformer_blocks.0.proj_mlp", &[4 * D, D]);
    diffusers.diffusers("transformer.norm_out.linear", &[2 * D, D]);
    let parts = [(&kohya, 0.7), (&diffusers, -0.4)];
    assert_eq!(
        converted(&parts, folder.path(), true, Dialect::Kohya),
        [
            "lora_te1.text_model_encoder_layers_0_mlp_fc1",
            "lora_unet.double_blocks_0_img_attn_qkv",
            "lora_unet.final_layer_adaLN_modulation_1",
            "lora_unet.single_blocks_0_linear1",
            "lora_unet.single_blocks_0_linear2",
        ]
    );
    let single = flux_original().within("model.diffusion_model");
    let single = single.and(&clip().within("text_encoders.clip_l.transformer.text_model")).file();
    assert_eq!(
        converted(&parts, single.as_ref(), true, Dialect::Diffusers),
        [
            "text_encoder.text_model.encoder.layers.0.mlp.fc1",
            "transformer.norm_out.linear",
            "transformer.single_transformer_blocks.0.proj_mlp",
            "transformer.single_transformer_blocks.0.proj_out",
            "transformer.transformer_blocks.0.attn.to_k",
            "transformer.transformer_blocks.0.attn.to_q",
            "transformer.transformer_blocks.0.attn.to_v",
        ]
    );
}

#[test]
fn a_core_is_multiplied_out_and_row_magnitudes_follow_their_rows() {
    let (mut adapter, base) = (Net::new(5), names::unet(true).file());
    adapter.kohya("lora_unet_input_blocks_2_0_op", &[4, 4, 1, 1]);
    adapter.add("lora_unet_input_blocks_2_0_op.lora_mid.weight", &[2, 2, 3, 3]);
    adapter.add("lora_unet_input_blocks_2_0_op.dora_scale", &[4, 1, 1, 1]);
    let saved = |to| converted(&[(&adapter, 1.0)], base.as_ref(), true, to);
    assert_eq!(saved(Dialect::Diffusers), ["unet.down_blocks.0.downsamplers.0.conv"]);
    assert_eq!(saved(Dialect::Kohya), ["lora_unet.down_blocks_0_downsamplers_0_conv"]);

    let mut adapter = Net::new(5);
    adapter.kohya("lora_unet_double_blocks_0_img_attn_qkv", &[3 * D, D]);
    adapter.add("lora_unet_double_blocks_0_img_attn_qkv.dora_scale", &[3 * D, 1]);
    assert_eq!(
        converted(&[(&adapter, 1.0)], flux().file().as_ref(), true, Dialect::Diffusers).len(),
        3
    );
}

#[test]
fn a_blend_within_one_dialect_needs_no_base() {
    let (mut one, mut other, base) = (Net::new(5), Net::new(6), flux().file());
    one.kohya("lora_unet_final_layer_linear", &[4, D]);
    other.kohya("lora_unet_final_layer_linear", &[4, D]);
    one.metadata["modelspec.trigger_phrase"] = "ohwx, oil paint".into();
    let (parts, folder) = ([(&one, 0.5), (&other, 2.0)], Folder::new());
    assert_eq!(converted(&parts, base.as_ref(), false, Dialect::Kohya).len(), 1);
    let saved = save(&parts, None, Dialect::Kohya, &folder.join("out.safetensors")).unwrap();
    assert_eq!(saved.info().trigger_words(), ["ohwx", "oil paint"]);
    refused(
        save(&parts, None, Dialect::Diffusers, &folder.join("other")),
        InvalidArgument,
        &["give the base"],
    );
}

#[test]
fn without_a_base_layers_keep_their_paths_and_must_agree() {
    let (mut diffusers, (base, _), folder) = (Net::new(5), flux_pipeline(), Folder::new());
    diffusers.diffusers("transformer.transformer_blocks.0.attn.to_out.0", &[D, D]);
    diffusers.diffusers("text_encoder.encoder.layers.0.mlp.fc1", &[10, 6]);
    assert_eq!(
        converted(&[(&diffusers, 0.5)], base.path(), false, Dialect::Kohya),
        [
            "lora_te1.text_model_encoder_layers_0_mlp_fc1",
            "lora_transformer.transformer_blocks_0_attn_to_out_0"
        ]
    );

    let (mut one, mut other) = (Net::new(5), Net::new(6));
    one.kohya("lora_unet_double_blocks_0_img_attn_proj", &[D, D]);
    other.kohya("lora_transformer_transformer_blocks_0_attn_to_out_0", &[D, D]);
    let parts = [(&one, 1.0), (&other, 1.0)];
    refused(
        save(&parts, None, Dialect::Kohya, &folder.join("out")),
        InvalidArgument,
        &["different names"],
    );
    assert_eq!(converted(&parts, base.path(), true, Dialect::Kohya).len(), 1);
}

#[test]
fn what_the_other_format_cannot_hold_is_refused() {
    let (base, folder) = (flux().file(), Folder::new());
    let q = "transformer.transformer_blocks.0.attn.to_q";
    for (role, shape, to, mention) in [
        ("diff_b", &[D][..], Dialect::Diffusers, "a difference"),
        ("dora_scale", &[1, D], Dialect::Diffusers, "along the inputs"),
        ("dora_scale", &[D, 1], Dialect::Kohya, "joins or reorders"),
        ("dora_scale", &[D, 1], Dialect::Diffusers, "one method"),
        ("alpha", &[], Dialect::Peft, "image or video model"),
        ("alpha", &[], Dialect::ComfyUi, "kohya"),
    ] {
        let mut adapter = Net::new(5);
        adapter.kohya("transformer.proj_out", &[4, D]);
        adapter.kohya(q, &[D, D]);
        adapter.add(&format!("{q}.{role}"), shape);
        refused(
            save(&[(&adapter, 1.0)], Some(base.as_ref()), to, &folder.join("out")),
            Unsupported,
            &[mention],
        );
        assert!(snapshot(&folder).is_empty());
    }
}

#[test]
fn ties_takes_the_pieces_of_a_joined_layer_as_one_update() {
    let (mut adapter, base, folder) = (Net::new(6), flux_original().file(), Folder::new());
    for piece in ["to_q", "to_k", "to_v"] {
        adapter.diffusers(&format!("transformer.transformer_blocks.0.attn.{piece}"), &[D, D]);
    }
    let (file, checkpoint) = (adapter.file(), Checkpoint::open(&base).unwrap());
    let options = SaveOptions::new().base(&checkpoint).rank(lorafuse::Rank::Fixed(D));
    let options = options.method(lorafuse::BlendMethod::Ties { density: 0.25 });
    let (whole, output) = (Adapter::open(&file).unwrap(), folder.join("out.safetensors"));
    whole.save(&output, Dialect::Kohya, &options).unwrap();

    let key = "double_blocks.0.img_attn.qkv.weight";
    let fused = |adapter: &Adapter| {
        let all = fused_with(base.as_ref(), Fusion::new().adapter(adapter, 1.0)).unwrap();
        Nd::of(all.get(key).unwrap())
    };
    let before = Nd::of(&flux_original().tensors()[key]);
    let mut expected = fused(&whole).plus(-1.0, &before);
    let mut sizes: Vec<_> = expected.values.iter().map(|value| value.abs()).collect();
    sizes.sort_by(f64::total_cmp);
    let least = sizes[sizes.len() * 3 / 4];
    expected.values.iter_mut().filter(|value| value.abs() < least).for_each(|value| *value = 0.0);
    let found = fused(&Adapter::open(&output).unwrap()).plus(-1.0, &before);
    assert!(found.distance(&expected) < 1e-5);
}

#[test]
fn adalora_is_saved_with_the_shapes_of_the_base() {
    let case = crate::methods::cases::adalora("transformer_blocks.0.attn.to_k", [D, D]);
    let (folder, (base, _), output) = (case.draft.save(), flux_pipeline(), Folder::new());
    let (adapter, output) = (Adapter::open(&folder).unwrap(), output.join("out"));
    refused(adapter.save(&output, Dialect::Kohya, &SaveOptions::new()), InvalidArgument, &["base"]);
    let options = SaveOptions::new().base(&Checkpoint::open(&base).unwrap());
    adapter.save(&output, Dialect::Diffusers, &options).unwrap();
    let [wanted, got] = [adapter, Adapter::open(&output).unwrap()]
        .map(|it| fused_with(&base, Fusion::new().adapter(&it, 1.0)).unwrap());
    got.iter().for_each(|(key, got)| assert_rounded(got, &Nd::of(wanted.get(key).unwrap())));
}
