//! What published models have besides their weights: old fields, lists, file names and idle biases.

use lorafuse::{ErrorKind, FindingKind};

use super::*;
use crate::verify::{assert_finds, verify};

fn with_tensor(lora: &Lora, name: &str, shape: &[usize], changes: serde_json::Value) -> Folder {
    let mut tensors = lora.peft_tensors();
    tensors.insert(format!("base_model.model.{name}"), Random(5).array(shape, 1.0).f32());
    Folder::peft(&tensors, &merged(lora.peft_config(), changes))
}

#[test]
fn older_configs_give_the_same_result() {
    let (packed, adapter) = (layouts::packed(SMALL, 4, true, false), lora(SMALL, 0.1).peft());
    let nf4 = layouts::bitsandbytes(SMALL, "nf4", true, DType::U8);
    let sparsity = json!({"format": "dense", "sparsity_structure": "unstructured"});
    for (layout, field, changes) in [
        (&packed, "compression_config", json!({"sparsity_config": sparsity})),
        (&nf4, "quantization_config", json!({"quant_method": null, "load_in_4bit": true})),
    ] {
        let (model, mut old) = (model_of(layout, &[Q]), model_of(layout, &[Q]));
        old.config.as_object_mut().unwrap().remove("quantization_config");
        old.config[field] = merged(layout.settings.clone(), changes);
        let [one, other] = [model, old].map(|it| fused(&it, &adapter, Fusion::new()).unwrap());
        assert_same(&one, &other);
    }
}

#[test]
fn a_new_classifier_joins_the_layers_that_stay_dense() {
    let settings = json!({"task_type": "SEQ_CLS", "modules_to_save": ["score"]});
    let adapter = with_tensor(&lora(SMALL, 0.1), "score.weight", &[3, 192], settings);
    let packed = || layouts::packed(SMALL, 4, true, false);
    let nf4 = || layouts::bitsandbytes(SMALL, "nf4", true, DType::U8);
    for (layout, list, before, after) in [
        (packed(), "ignore", json!(null), json!(["score"])),
        (packed(), "ignore", json!(["re:.*ore$"]), json!(["re:.*ore$"])),
        (nf4(), "llm_int8_skip_modules", json!(["lm_head"]), json!(["lm_head", "score"])),
        (nf4(), "llm_int8_skip_modules", json!(null), json!(null)),
    ] {
        let mut model = model_of(&layout, &[Q]);
        model.config["model_type"] = "llama".into();
        model.config["architectures"] = json!(["LlamaForCausalLM"]);
        model.config["quantization_config"][list] = before.clone();
        let result = fused(&model, &adapter, Fusion::new()).unwrap();
        let mut saved = model.clone();
        saved.tensors = result.iter().map(|(name, it)| (name.into(), it.clone())).collect();
        saved.config = serde_json::from_str(result.config().unwrap()).unwrap();
        assert_eq!(saved.config["quantization_config"][list], after);
        assert_finds(&verify(&model, &adapter, saved.save()), &[]);
        if before != after {
            saved.config["quantization_config"][list] = before;
            let expected = [(FindingKind::WrongConfig, "quantization_config")];
            assert_finds(&verify(&model, &adapter, saved.save()), &expected);
        }
    }
}

#[test]
fn a_bias_that_the_model_does_not_have_is_dropped_and_takes_no_update() {
    let (lora, bias) = (lora(SMALL, 0.1), format!("{Q}.bias"));
    let with_bias =
        with_tensor(&lora, &format!("{Q}.lora_B.bias"), &[96], json!({"lora_bias": true}));
    for (changes, is_real) in [
        (json!({"model_type": "llama"}), false),
        (json!({"model_type": "llama", "attention_bias": true}), true),
        (json!({"model_type": "qwen2"}), true),
    ] {
        let mut model = model_of(&layouts::gptq(SMALL, 4, json!({})), &[Q]);
        model.config = merged(model.config, changes);
        model.tensors.insert(bias.clone(), Random(1).array(&[96], 0.0).f32());
        for dequantize in [false, true] {
            let result = fused(&model, &lora.peft(), Fusion::new().dequantize(dequantize)).unwrap();
            assert_eq!(result.get(&bias).is_some(), is_real || !dequantize);
        }
        let result = fused(&model, &with_bias, Fusion::new());
        if is_real {
            result.unwrap();
        } else {
            refused(result, ErrorKind::Unsupported, &[&bias, "no such bias"]);
        }
    }
}

#[test]
fn a_dense_result_of_autogptq_s_file_gets_the_name_that_transformers_loads() {
    let (base, name) =
        (model_of(&layouts::gptq(SMALL, 4, json!({})), &[Q]).save(), "gptq_model-4bit.safetensors");
    std::fs::rename(base.join("model.safetensors"), base.join(name)).unwrap();
    for (dequantize, expected) in [(false, name), (true, "model.safetensors")] {
        let (out, fusion) = (Folder::new(), Fusion::new().dequantize(dequantize));
        super::models::export(&base, &lora(SMALL, 0.1).peft(), fusion, &out);
        assert!(out.join("out").join(expected).exists());
    }
}
