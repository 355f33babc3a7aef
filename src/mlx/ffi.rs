//! The cxx bridge. Every function returns `Result`, since a throw through any other aborts.

pub use bridge::*;

#[cxx::bridge(namespace = "lorafuse")]
mod bridge {
    /// MLX's element types.
    #[repr(u8)]
    enum Element {
        Bool,
        U8,
        U16,
        U32,
        U64,
        I8,
        I16,
        I32,
        I64,
        F16,
        BF16,
        F32,
        F64,
        C64,
    }

    /// From the slowest to the fastest. The baseline of aarch64 is NEON.
    #[derive(Debug)]
    #[repr(u8)]
    enum InstructionSet {
        Baseline,
        Avx2,
        Avx512,
    }

    /// `coding` and `real` are the values of `Coding` and `Float` in cpp/kernel/kernel.h.
    #[derive(Clone, Copy, PartialEq)]
    struct Format {
        coding: u8,
        real: u8,
        bits: u32,
        group: u32,
        variant: u8,
    }

    struct BlockSpec {
        rows: usize,
        cols: usize,
        rank: usize,
        from: Format,
        to: Format,
        seed: u64,
        first_row: u64,
        strength: f64,
        set: InstructionSet,
    }

    /// Evaluated arrays, or null.
    struct Operands {
        left: UniquePtr<Array>,
        right: UniquePtr<Array>,
        row_gain: UniquePtr<Array>,
        col_gain: UniquePtr<Array>,
        extra: UniquePtr<Array>,
        anchors: UniquePtr<Array>,
        magnitudes: UniquePtr<Array>,
    }

    /// `LevelSet` in cpp/kernel/kernel.h.
    #[derive(Debug)]
    #[repr(u8)]
    enum LevelSet {
        Integers,
        E4M3,
        E2M1,
        Table,
    }

    /// `Cells` there. An empty slice stands for null.
    struct CellSpec<'a> {
        cols: usize,
        row_starts: &'a [u64],
        places: &'a [u32],
        width: usize,
        scales: &'a [f32],
        zeros: &'a [f32],
        zero: f32,
        levels: LevelSet,
        lowest: f32,
        highest: f32,
        table: [f32; 16],
        set: InstructionSet,
    }

    /// `Change` there.
    struct ChangeSpec<'a> {
        weights: &'a [f32],
        targets: &'a [f32],
        is_on_grid: bool,
        seed: u64,
        first: u64,
    }

    /// `Product` there, with the strides of each factor.
    struct ProductSpec {
        rows: usize,
        inner: usize,
        cols: usize,
        left: [usize; 2],
        right: [usize; 2],
        set: InstructionSet,
    }

    #[repr(u8)]
    enum Decomposition {
        Qr,
        Svd,
        Eigen,
    }

    #[derive(Default)]
    struct Sums {
        kept: f64,
        update: f64,
        error: f64,
        finite: bool,
    }

    unsafe extern "C++" {
        include!("lorafuse/cpp/bridge.h");

        type Array;
        type Group;

        fn version() -> Result<String>;
        fn has_gpu() -> Result<bool>;
        fn clear_cache() -> Result<()>;
        fn set_cache_limit(bytes: usize) -> Result<()>;

        fn allocate(shape: &[i32], element: Element) -> Result<UniquePtr<Array>>;
        fn share(a: &Array) -> Result<UniquePtr<Array>>;
        fn adopt(a: &Array) -> Result<UniquePtr<Array>>;
        fn evaluate(a: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn address(a: &Array) -> Result<*mut u8>;
        fn shape(a: &Array) -> Result<&[i32]>;
        fn element_of(a: &Array) -> Result<Element>;

        fn astype(a: &Array, element: Element, gpu: bool) -> Result<UniquePtr<Array>>;
        fn reshape(a: &Array, shape: &[i32], gpu: bool) -> Result<UniquePtr<Array>>;
        fn broadcast_to(a: &Array, shape: &[i32], gpu: bool) -> Result<UniquePtr<Array>>;
        fn transpose(a: &Array, axes: &[i32], gpu: bool) -> Result<UniquePtr<Array>>;
        fn slice(a: &Array, start: &[i32], stop: &[i32], gpu: bool) -> Result<UniquePtr<Array>>;
        fn take(a: &Array, indices: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn concatenate(a: &Array, b: &Array, axis: i32, gpu: bool) -> Result<UniquePtr<Array>>;
        fn add(a: &Array, b: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn subtract(a: &Array, b: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn multiply(a: &Array, b: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn divide(a: &Array, b: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn matmul(a: &Array, b: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn sqrt(a: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn tanh(a: &Array, gpu: bool) -> Result<UniquePtr<Array>>;
        fn sum(a: &Array, axis: i32, gpu: bool) -> Result<UniquePtr<Array>>;
        fn argmax(a: &Array, axis: i32, gpu: bool) -> Result<UniquePtr<Array>>;
        fn softmax(a: &Array, axis: i32, gpu: bool) -> Result<UniquePtr<Array>>;
        /// MLX's own decoding, which tests compare ours with.
        #[allow(dead_code)]
        fn dequantize(
            codes: &Array,
            scales: &Array,
            biases: &UniquePtr<Array>,
            group: i32,
            bits: i32,
            mode: &str,
        ) -> Result<UniquePtr<Array>>;

        fn decompose(a: &Array, kind: Decomposition, factors: &mut [f64]) -> Result<()>;

        fn join(backend: &str) -> Result<UniquePtr<Group>>;
        fn group_rank(group: &Group) -> Result<i32>;
        fn group_size(group: &Group) -> Result<i32>;
        fn all_gather(group: &Group, a: &Array) -> Result<UniquePtr<Array>>;
        fn send(group: &Group, a: &Array, to: i32) -> Result<()>;
        fn recv_like(group: &Group, a: &Array, from: i32) -> Result<UniquePtr<Array>>;
        fn exit_now(code: i32) -> Result<()>;

        fn can_run(set: InstructionSet) -> Result<bool>;
        fn fuse(
            block: UniquePtr<Array>,
            spec: &BlockSpec,
            operands: &Operands,
            bytes: usize,
            sums: &mut Sums,
        ) -> Result<UniquePtr<Array>>;
        fn square_sums(
            block: &Array,
            spec: &BlockSpec,
            operands: &Operands,
            by_column: bool,
        ) -> Result<UniquePtr<Array>>;
        fn decode_cells(spec: &CellSpec, codes: &[u8], values: &mut [f32]) -> Result<()>;
        fn widen_ranges(
            spec: &CellSpec,
            values: &[f32],
            lows: &mut [f32],
            highs: &mut [f32],
        ) -> Result<()>;
        fn round_cells(spec: &CellSpec, change: &ChangeSpec, codes: &mut [u8]) -> Result<Sums>;
        fn add_float_product(
            spec: &ProductSpec,
            left: &[f32],
            right: &[f32],
            out: &mut [f32],
        ) -> Result<()>;
        fn add_double_product(
            spec: &ProductSpec,
            left: &[f64],
            right: &[f64],
            out: &mut [f64],
        ) -> Result<()>;
    }
}
