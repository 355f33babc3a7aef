//! Limits on input, each far above real use. docs/formats.md lists them.

/// A safetensors header, as in the safetensors library, or a GGUF header with its metadata.
pub const HEADER_BYTES: u64 = 100_000_000;
/// A config or an index.
pub const JSON_BYTES: u64 = 100_000_000;
/// Entries of a config or an index, at all levels. Parsed, each takes about 100 bytes.
pub const JSON_ENTRIES: usize = 1_000_000;
/// sentence-transformers' list of modules.
pub const MODULE_LIST_BYTES: u64 = 100_000;
/// Levels of nesting, as serde_json fixes them.
pub const JSON_DEPTH: usize = 128;
/// A model's record of what was fused into it, which holds about 100 bytes for each adapter.
pub const RECORD_BYTES: usize = 1_000_000;
/// Bytes in a tensor that describes a quantized weight, such as bitsandbytes' `quant_state`.
pub const DESCRIPTION_BYTES: usize = 4096;
/// The pickle in a file from `torch.save`, which holds about 200 bytes for each tensor.
pub const PICKLE_BYTES: u64 = 32_000_000;
/// Operations in that pickle, about 35 for each tensor. They bound the memory that decoding takes.
pub const PICKLE_OPERATIONS: usize = 4_000_000;
/// The size of that file's non-contiguous tensors, which may repeat values, as a multiple of its own.
pub const PICKLE_COPIES: u64 = 4;
/// Keys in the metadata of a GGUF file.
pub const GGUF_KEYS: usize = 1 << 16;
/// The length of a key, or of a tensor's name.
pub const GGUF_NAME_BYTES: usize = 1 << 16;
/// Items in one array of that metadata, such as a tokenizer's merges.
pub const GGUF_ITEMS: usize = 4_000_000;
/// Arrays within arrays.
pub const GGUF_DEPTH: usize = 8;
/// What a GGUF file pads its tensors to.
pub const GGUF_ALIGNMENT: u64 = 1 << 20;
/// Tensors in one file.
pub const TENSORS: usize = 1_000_000;
/// Axes of a tensor.
pub const AXES: usize = 16;
/// The length of an axis, which MLX holds in an `i32`.
pub const AXIS_LENGTH: usize = i32::MAX as usize;
/// Values in one row of a weight that is computed on. A worker holds a few dozen rows.
pub const ROW_LENGTH: usize = 1 << 22;
/// The rank of one pair of factors.
pub const RANK: usize = 1 << 16;
/// The inputs that one block of OFT, or one butterfly of BOFT, turns together.
pub const ROTATED: usize = 1 << 14;
/// The reflections of HRA in one module. Their cost grows with the square of their number.
pub const REFLECTIONS: usize = 1 << 12;
/// The terms of OFT's Neumann series.
pub const SERIES_TERMS: usize = 64;
/// The length of one pattern in an adapter's config.
pub const PATTERN_BYTES: usize = 1 << 16;
/// The memory that one takes once it is compiled.
pub const PATTERN_COMPILED_BYTES: usize = 10 << 20;
/// Patterns in one field. Plain names of one length, with their dots in the same places, count once.
pub const PATTERNS: usize = 1024;
/// Backtracking steps in one match of a pattern.
pub const PATTERN_STEPS: usize = 100_000;
/// Threads that one call may use.
pub const THREADS: usize = 1024;
