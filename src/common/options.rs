//! The options that messages name, as each front end spells them.
//!
//! A message never spells an option itself. It formats one of these functions' results, as in
//! `bail!(Unsupported, "it is quantized; pass {}", options::dequantize())`.

use std::fmt::Display;

use super::message::in_each_spelling;

/// Makes a function of each line: `name(values) => Rust, command, Python;`.
macro_rules! options {
    ($($(#[$when:meta])? $name:ident($($value:ident),*) => $rust:literal, $command:literal, $python:literal;)*) => {
        $($(#[$when])? pub fn $name($($value: impl Display),*) -> String {
            $(let $value = $value.to_string();)*
            in_each_spelling([format!($rust), format!($command), format!($python)])
        })*
    };
}

options! {
    bits() => "Fusion::bits", "--bits", "bits";
    bits_of(width) => "Fusion::bits({width})", "--bits {width}", "bits={width}";
    conv1d_refuse() => "Conv1dPolicy::Refuse", "--conv1d refuse", "conv1d=\"refuse\"";
    conv1d_transpose() => "Fusion::conv1d(Conv1dPolicy::Transpose)", "--conv1d transpose", "conv1d=\"transpose\"";
    dequantize() => "Fusion::dequantize(true)", "--dequantize", "dequantize=True";
    dequantize_to_f32() => "Fusion::dequantize(true) and Fusion::dtype(DType::F32)", "--dequantize --dtype f32", "dequantize=True, dtype=\"f32\"";
    density() => "the density", "--density", "density";
    dtype_bf16_or_f32() => "Fusion::dtype(DType::BF16) or DType::F32", "--dtype bf16 or f32", "dtype=\"bf16\" or \"f32\"";
    dtype_f32() => "Fusion::dtype(DType::F32)", "--dtype f32", "dtype=\"f32\"";
    form() => "WeightMap::set_form or Catalog::set_form", "WeightMap::set_form or Catalog::set_form", "the argument form";
    group_size() => "Fusion::group_size", "--group-size", "group_size";
    ignore_config_field(name) => "ReadOptions::ignore_config_field({name:?})", "--ignore-config-field {name}", "ignore_config_field=[{name:?}]";
    max_growth() => "Fusion::max_growth", "--max-growth", "max_growth";
    max_growth_of(share) => "Fusion::max_growth({share})", "--max-growth {share}", "max_growth={share}";
    method() => "SaveOptions::method", "--method", "method";
    model() => "Inputs::open_model a source of your own", "--model", "the argument model";
    model_for_saving() => "SaveOptions::base", "--model", "the argument model";
    quantize() => "Fusion::quantize", "--quantize", "quantize";
    quantize_to(bits) => "Fusion::quantize(QuantizedFormat::Affine({bits}))", "--quantize {bits}bit", "quantize=\"{bits}bit\"";
    rank_of(rank) => "Rank::Fixed({rank})", "--rank {rank}", "rank={rank}";
    rank_or_energy() => "the Rank", "--rank or --energy", "rank or energy";
    rename(from, to) => "Fusion::rename({from:?}, {to:?})", "--rename {from}={to}", "rename={{{from:?}: {to:?}}}";
    overwrite() => "overwrite(true)", "--overwrite", "overwrite=True";
    tokenizer() => "Fusion::tokenizer or SaveOptions::tokenizer", "--tokenizer", "the argument tokenizer";
    #[cfg(feature = "hub-client")]
    private() => "the argument private", "--private", "private=True";
}
