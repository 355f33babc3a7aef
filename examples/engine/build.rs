//! Links the MLX in `ENGINE_MLX`, which has `include` and `lib`: statically if it has an archive.

use std::env;
use std::path::PathBuf;

fn main() {
    for file in ["src/mlx.rs", "src/mlx.h", "src/mlx.cpp"] {
        println!("cargo::rerun-if-changed={file}");
    }
    println!("cargo::rerun-if-env-changed=ENGINE_MLX");
    let mlx = env::var_os("ENGINE_MLX").expect("set ENGINE_MLX to the `mlx` folder of a wheel");
    let mlx = PathBuf::from(mlx);
    let mlx_include = mlx.join("include");

    // docs/building.md has these lines.
    #[cfg(feature = "host-mlx")]
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .include(&mlx_include)
        .includes(env::split_paths(&env::var_os("DEP_LORAFUSE_BRIDGE_INCLUDE").unwrap()))
        .file(env::var_os("DEP_LORAFUSE_BRIDGE_SOURCE").unwrap())
        .link_lib_modifier("+whole-archive")
        .compile("lorafuse_bridge");

    let mut own = cxx_build::bridge("src/mlx.rs");
    own.std("c++20").warnings(false).include(&mlx_include);
    own.file("src/mlx.cpp").compile("engine");

    let lib = mlx.join("lib");
    println!("cargo::rustc-link-search=native={}", lib.display());
    if !lib.join("libmlx.a").exists() {
        println!("cargo::rustc-link-lib=dylib=mlx");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    } else if cfg!(feature = "host-mlx") {
        println!("cargo::rustc-link-lib=static=mlx");
    } else {
        println!("cargo::rustc-link-lib=static:+whole-archive=mlx");
    }
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // This is the stricter test, as only GNU's linker cares about the order of libraries.
        println!("cargo::rustc-link-arg=-fuse-ld=bfd");
        // It does not find what the LAPACK in older wheels needs, though the loader does.
        println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");
    }
}
