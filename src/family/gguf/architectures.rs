//! The architectures whose conversion to GGUF is known, with what it does to each tensor.
//!
//! Source: the model classes of `convert_hf_to_gguf.py` in llama.cpp build 8646, and the names in
//! gguf-py's `tensor_mapping.py`. `tests/interop/test_gguf.py` checks each entry against them.

use super::Change::{self, Conv1d, Depthwise, Experts, NegatedExp, OneRow, PlusOne, Reordered};
use super::order::Order::{self, RotaryKeys, RotaryQueries};
use super::{Architecture, Name, Names};

const fn name(stored: &'static str, original: &'static str) -> Name {
    changed(stored, original, &[])
}

const fn changed(stored: &'static str, original: &'static str, changes: &'static [Change]) -> Name {
    Name { stored, original, changes }
}

const ENDS: Names = &[
    name("token_embd", "model.embed_tokens"),
    name("output_norm", "model.norm"),
    name("output", "lm_head"),
];
const ATTENTION: Names = &[
    name("attn_norm", "input_layernorm"),
    name("attn_q", "self_attn.q_proj"),
    name("attn_k", "self_attn.k_proj"),
    name("attn_v", "self_attn.v_proj"),
    name("attn_output", "self_attn.o_proj"),
    name("attn_q_norm", "self_attn.q_norm"),
    name("attn_k_norm", "self_attn.k_norm"),
];
const MLP: Names = &[
    name("ffn_norm", "post_attention_layernorm"),
    name("ffn_gate", "mlp.gate_proj"),
    name("ffn_up", "mlp.up_proj"),
    name("ffn_down", "mlp.down_proj"),
];

/// LlamaModel, which Granite and SmolLM3 inherit from.
const PERMUTED: Names = &[
    changed("attn_q", "self_attn.q_proj", &[Reordered(RotaryQueries)]),
    changed("attn_k", "self_attn.k_proj", &[Reordered(RotaryKeys)]),
];
const MIXTRAL: Names = &[
    name("ffn_gate_inp", "block_sparse_moe.gate"),
    changed("ffn_gate_exps", "block_sparse_moe.experts.*.w1", &[Experts]),
    changed("ffn_down_exps", "block_sparse_moe.experts.*.w2", &[Experts]),
    changed("ffn_up_exps", "block_sparse_moe.experts.*.w3", &[Experts]),
    name("ffn_gate_up_exps", "block_sparse_moe.experts.gate_up_proj"),
];

/// Qwen2MoeModel, which Qwen3's and Qwen3.5's mixtures inherit from.
const QWEN_EXPERTS: Names = &[
    name("ffn_gate_inp", "mlp.gate"),
    changed("ffn_gate_exps", "mlp.experts.*.gate_proj", &[Experts]),
    changed("ffn_up_exps", "mlp.experts.*.up_proj", &[Experts]),
    changed("ffn_down_exps", "mlp.experts.*.down_proj", &[Experts]),
    name("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    changed("ffn_gate_inp_shexp", "mlp.shared_expert_gate", &[OneRow]),
    name("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    name("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    name("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// The norms that Gemma and Qwen3.5 compute with `1 + weight`.
const SHIFTED_NORMS: Names = &[
    changed("output_norm", "model.norm", &[PlusOne]),
    changed("attn_norm", "input_layernorm", &[PlusOne]),
    changed("attn_q_norm", "self_attn.q_norm", &[PlusOne]),
    changed("attn_k_norm", "self_attn.k_norm", &[PlusOne]),
    changed("post_attention_norm", "post_attention_layernorm", &[PlusOne]),
    changed("ffn_norm", "pre_feedforward_layernorm", &[PlusOne]),
    changed("post_ffw_norm", "post_feedforward_layernorm", &[PlusOne]),
];
const NORMS_AFTER: Names = &[
    name("post_attention_norm", "post_attention_layernorm"),
    name("post_ffw_norm", "post_feedforward_layernorm"),
];

/// Qwen3NextModel and _LinearAttentionVReorderBase.
const GATED_DELTA_NET: Names = &[
    changed("attn_qkv", "linear_attn.in_proj_qkv", &[Reordered(Order::ValueRows)]),
    changed("attn_gate", "linear_attn.in_proj_z", &[Reordered(Order::ValueRows)]),
    changed("ssm_alpha", "linear_attn.in_proj_a", &[Reordered(Order::ValueHeads)]),
    changed("ssm_beta", "linear_attn.in_proj_b", &[Reordered(Order::ValueHeads)]),
    changed("ssm_conv1d", "linear_attn.conv1d", &[Depthwise, Reordered(Order::ValueRows)]),
    changed("ssm_a", "linear_attn.A_log", &[NegatedExp, Reordered(Order::ValueHeads)]),
    changed("ssm_dt.bias", "linear_attn.dt_bias", &[Reordered(Order::ValueHeads)]),
    name("ssm_norm", "linear_attn.norm"),
    changed("ssm_out", "linear_attn.out_proj", &[Reordered(Order::ValueColumns)]),
];

const PHI3: Names = &[name("attn_qkv", "self_attn.qkv_proj"), name("ffn_up", "mlp.gate_up_proj")];

/// The converter parts the gate from the up projection, and stores each as `[out, in]`. mlx-lm does
/// the same, so these stacks go by its names.
const GPT_OSS: Names = &[
    name("attn_sinks.weight", "self_attn.sinks"),
    name("ffn_gate_inp", "mlp.router"),
    name("ffn_gate_exps", "mlp.experts.gate_proj"),
    name("ffn_up_exps", "mlp.experts.up_proj"),
    name("ffn_down_exps", "mlp.experts.down_proj"),
];

const GPT2: Names = &[
    name("token_embd", "transformer.wte"),
    name("position_embd", "transformer.wpe"),
    name("output_norm", "transformer.ln_f"),
    name("output", "lm_head"),
    name("attn_norm", "ln_1"),
    name("ffn_norm", "ln_2"),
    changed("attn_qkv", "attn.c_attn", &[Conv1d]),
    changed("attn_output", "attn.c_proj", &[Conv1d]),
    changed("ffn_up", "mlp.c_fc", &[Conv1d]),
    changed("ffn_down", "mlp.c_proj", &[Conv1d]),
];

const fn decoder(
    name: &'static str,
    model_types: &'static [&'static str],
    names: &'static [Names],
) -> Architecture {
    Architecture {
        name,
        model_types,
        layers: "model.layers",
        names,
        can_untie: true,
        cuts_vocabulary: false,
    }
}

pub static ALL: [Architecture; 15] = [
    decoder("llama", &["llama", "mistral", "mixtral"], &[PERMUTED, ENDS, ATTENTION, MLP, MIXTRAL]),
    decoder("granite", &["granite"], &[PERMUTED, ENDS, ATTENTION, MLP]),
    decoder("smollm3", &["smollm3"], &[PERMUTED, ENDS, ATTENTION, MLP]),
    decoder("qwen2", &["qwen2"], &[ENDS, ATTENTION, MLP]),
    decoder("qwen3", &["qwen3"], &[ENDS, ATTENTION, MLP]),
    decoder("qwen2moe", &["qwen2_moe"], &[ENDS, ATTENTION, MLP, QWEN_EXPERTS]),
    decoder("qwen3moe", &["qwen3_moe"], &[ENDS, ATTENTION, MLP, QWEN_EXPERTS]),
    decoder("qwen35", &["qwen3_5_text"], &[SHIFTED_NORMS, ENDS, ATTENTION, MLP, GATED_DELTA_NET]),
    decoder(
        "qwen35moe",
        &["qwen3_5_moe_text"],
        &[SHIFTED_NORMS, ENDS, ATTENTION, QWEN_EXPERTS, GATED_DELTA_NET],
    ),
    Architecture {
        can_untie: false,
        ..decoder("gemma2", &["gemma2"], &[SHIFTED_NORMS, ENDS, ATTENTION, MLP])
    },
    Architecture {
        cuts_vocabulary: true,
        ..decoder("gemma3", &["gemma3_text"], &[SHIFTED_NORMS, ENDS, ATTENTION, MLP])
    },
    decoder("phi3", &["phi3"], &[PHI3, ENDS, ATTENTION, MLP]),
    decoder("olmo2", &["olmo2", "olmo3"], &[NORMS_AFTER, ENDS, ATTENTION, MLP]),
    decoder("gpt-oss", &["gpt_oss"], &[GPT_OSS, NORMS_AFTER, ENDS, ATTENTION]),
    Architecture { layers: "transformer.h", ..decoder("gpt2", &["gpt2"], &[GPT2]) },
];
