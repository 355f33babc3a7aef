//! The original names of each family, beside diffusers'.
//!
//! Source: diffusers' `single_file_utils.py`. tests/interop/test_diffusion.py checks every row.

/// How the original tensor differs from diffusers' tensors, once their rows have been joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    /// The two halves of the rows have changed places.
    Swapped,
    /// The same, but only in the last block of the stack.
    SwappedInLast,
    Transposed,
    /// The parts are not equal: all but the last have as many rows as the weight has columns.
    LongLast,
}

/// A module or a tensor. The first rule that matches counts, and the rest of a path stays as it is.
pub struct Rule {
    pub original: &'static str,
    /// The original holds the rows of these, in this order.
    pub parts: &'static [&'static str],
    pub change: Change,
}

macro_rules! rules {
    ($($original:literal => $($part:literal),+ $(: $change:ident)?;)*) => {
        &[$(Rule {
            original: $original,
            parts: &[$($part),+],
            change: [$(Change::$change,)? Change::None][0],
        }),*]
    };
}

/// A stack's original name, diffusers' name for it, and the rules within each of its blocks.
pub type Stack = (&'static str, &'static str, &'static [Rule]);

pub struct Table {
    pub stacks: &'static [Stack],
    pub top: &'static [Rule],
}

/// Its blocks are numbered in two different ways, which `naming` works out.
pub const UNET: Table = Table {
    stacks: &[],
    top: rules! {
        "input_blocks.0.0" => "conv_in";
        "out.0" => "conv_norm_out";
        "out.2" => "conv_out";
        "time_embed.0" => "time_embedding.linear_1";
        "time_embed.2" => "time_embedding.linear_2";
        "label_emb.0.0" => "add_embedding.linear_1";
        "label_emb.0.2" => "add_embedding.linear_2";
    },
};

pub const RESNET: &[Rule] = rules! {
    "in_layers.0" => "norm1";
    "in_layers.2" => "conv1";
    "emb_layers.1" => "time_emb_proj";
    "out_layers.0" => "norm2";
    "out_layers.3" => "conv2";
    "skip_connection" => "conv_shortcut";
};

pub const OPEN_CLIP: Table = Table {
    stacks: &[(
        "transformer.resblocks",
        "encoder.layers",
        rules! {
            "attn.in_proj_weight" => "self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight";
            "attn.in_proj_bias" => "self_attn.q_proj.bias", "self_attn.k_proj.bias", "self_attn.v_proj.bias";
            "attn.out_proj" => "self_attn.out_proj";
            "mlp.c_fc" => "mlp.fc1";
            "mlp.c_proj" => "mlp.fc2";
            "ln_1" => "layer_norm1";
            "ln_2" => "layer_norm2";
        },
    )],
    top: rules! {
        "token_embedding" => "embeddings.token_embedding";
        "positional_embedding" => "embeddings.position_embedding.weight";
        "ln_final" => "final_layer_norm";
        // Some files have it as a linear layer's weight already.
        "text_projection.weight" => "text_projection.weight";
        "text_projection" => "text_projection.weight": Transposed;
    },
};

pub const FLUX: Table = Table {
    stacks: &[
        (
            "double_blocks",
            "transformer_blocks",
            rules! {
                "img_attn.qkv" => "attn.to_q", "attn.to_k", "attn.to_v";
                "txt_attn.qkv" => "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj";
                "img_attn.proj" => "attn.to_out.0";
                "txt_attn.proj" => "attn.to_add_out";
                "img_mod.lin" => "norm1.linear";
                "txt_mod.lin" => "norm1_context.linear";
                "img_mlp.0" => "ff.net.0.proj";
                "img_mlp.2" => "ff.net.2";
                "txt_mlp.0" => "ff_context.net.0.proj";
                "txt_mlp.2" => "ff_context.net.2";
                "img_attn.norm.query_norm.scale" => "attn.norm_q.weight";
                "img_attn.norm.key_norm.scale" => "attn.norm_k.weight";
                "txt_attn.norm.query_norm.scale" => "attn.norm_added_q.weight";
                "txt_attn.norm.key_norm.scale" => "attn.norm_added_k.weight";
            },
        ),
        (
            "single_blocks",
            "single_transformer_blocks",
            rules! {
                "linear1" => "attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp": LongLast;
                "linear2" => "proj_out";
                "modulation.lin" => "norm.linear";
                "norm.query_norm.scale" => "attn.norm_q.weight";
                "norm.key_norm.scale" => "attn.norm_k.weight";
            },
        ),
    ],
    top: rules! {
        "img_in" => "x_embedder";
        "txt_in" => "context_embedder";
        "time_in.in_layer" => "time_text_embed.timestep_embedder.linear_1";
        "time_in.out_layer" => "time_text_embed.timestep_embedder.linear_2";
        "vector_in.in_layer" => "time_text_embed.text_embedder.linear_1";
        "vector_in.out_layer" => "time_text_embed.text_embedder.linear_2";
        "guidance_in.in_layer" => "time_text_embed.guidance_embedder.linear_1";
        "guidance_in.out_layer" => "time_text_embed.guidance_embedder.linear_2";
        "final_layer.linear" => "proj_out";
        "final_layer.adaLN_modulation.1" => "norm_out.linear": Swapped;
    },
};

pub const SD3: Table = Table {
    stacks: &[(
        "joint_blocks",
        "transformer_blocks",
        rules! {
            "x_block.attn.qkv" => "attn.to_q", "attn.to_k", "attn.to_v";
            "x_block.attn2.qkv" => "attn2.to_q", "attn2.to_k", "attn2.to_v";
            "context_block.attn.qkv" => "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj";
            "x_block.attn.proj" => "attn.to_out.0";
            "x_block.attn2.proj" => "attn2.to_out.0";
            "context_block.attn.proj" => "attn.to_add_out";
            "x_block.attn.ln_q" => "attn.norm_q";
            "x_block.attn.ln_k" => "attn.norm_k";
            "x_block.attn2.ln_q" => "attn2.norm_q";
            "x_block.attn2.ln_k" => "attn2.norm_k";
            "context_block.attn.ln_q" => "attn.norm_added_q";
            "context_block.attn.ln_k" => "attn.norm_added_k";
            "x_block.mlp.fc1" => "ff.net.0.proj";
            "x_block.mlp.fc2" => "ff.net.2";
            "context_block.mlp.fc1" => "ff_context.net.0.proj";
            "context_block.mlp.fc2" => "ff_context.net.2";
            "x_block.adaLN_modulation.1" => "norm1.linear";
            "context_block.adaLN_modulation.1" => "norm1_context.linear": SwappedInLast;
        },
    )],
    top: rules! {
        "x_embedder.proj" => "pos_embed.proj";
        "pos_embed" => "pos_embed.pos_embed";
        "t_embedder.mlp.0" => "time_text_embed.timestep_embedder.linear_1";
        "t_embedder.mlp.2" => "time_text_embed.timestep_embedder.linear_2";
        "y_embedder.mlp.0" => "time_text_embed.text_embedder.linear_1";
        "y_embedder.mlp.2" => "time_text_embed.text_embedder.linear_2";
        "final_layer.linear" => "proj_out";
        "final_layer.adaLN_modulation.1" => "norm_out.linear": Swapped;
    },
};

const WAN_BLOCK: &[Rule] = rules! {
    "self_attn.q" => "attn1.to_q";
    "self_attn.k" => "attn1.to_k";
    "self_attn.v" => "attn1.to_v";
    "self_attn.o" => "attn1.to_out.0";
    "self_attn" => "attn1";
    "cross_attn.q" => "attn2.to_q";
    "cross_attn.k" => "attn2.to_k";
    "cross_attn.v" => "attn2.to_v";
    "cross_attn.o" => "attn2.to_out.0";
    "cross_attn.k_img" => "attn2.add_k_proj";
    "cross_attn.v_img" => "attn2.add_v_proj";
    "cross_attn.norm_k_img" => "attn2.norm_added_k";
    "cross_attn" => "attn2";
    "ffn.0" => "ffn.net.0.proj";
    "ffn.2" => "ffn.net.2";
    "norm3" => "norm2";
    "before_proj" => "proj_in";
    "after_proj" => "proj_out";
    "modulation" => "scale_shift_table";
};

pub const WAN: Table = Table {
    stacks: &[("blocks", "blocks", WAN_BLOCK), ("vace_blocks", "vace_blocks", WAN_BLOCK)],
    top: rules! {
        "text_embedding.0" => "condition_embedder.text_embedder.linear_1";
        "text_embedding.2" => "condition_embedder.text_embedder.linear_2";
        "time_embedding.0" => "condition_embedder.time_embedder.linear_1";
        "time_embedding.2" => "condition_embedder.time_embedder.linear_2";
        "time_projection.1" => "condition_embedder.time_proj";
        "img_emb.proj.0" => "condition_embedder.image_embedder.norm1";
        "img_emb.proj.1" => "condition_embedder.image_embedder.ff.net.0.proj";
        "img_emb.proj.3" => "condition_embedder.image_embedder.ff.net.2";
        "img_emb.proj.4" => "condition_embedder.image_embedder.norm2";
        "head.head" => "proj_out";
        "head.modulation" => "scale_shift_table";
    },
};
