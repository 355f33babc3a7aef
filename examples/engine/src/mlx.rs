//! The engine's own bridge to its own MLX. It knows nothing of lorafuse.

pub use bridge::*;

#[cxx::bridge(namespace = "engine")]
mod bridge {
    struct Named {
        name: String,
        array: UniquePtr<Array>,
    }

    unsafe extern "C++" {
        include!("engine/src/mlx.h");

        /// An `mlx::core::array`.
        type Array;

        /// The arrays of a safetensors file. MLX reads each when it is first evaluated.
        fn load(file: &str) -> Result<Vec<Named>>;
        fn evaluate(array: &Array) -> Result<()>;
        /// Another handle to the same memory.
        fn share(array: &Array) -> Result<UniquePtr<Array>>;
        fn byte_len(array: &Array) -> usize;
        fn address(array: &Array) -> Result<usize>;
        fn values(array: &Array) -> Result<Vec<f32>>;

        fn version() -> String;
        fn active_memory() -> usize;
        fn choose_settings() -> Result<()>;
        fn has_its_settings() -> Result<bool>;
    }
}
