//! Compiles the C++: the bridge once, and the kernels once for each instruction set.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{Target, run};

/// Fails early, and with the remedy, if there is no C++20 compiler.
pub fn check_compiler(target: &Target) -> Result<()> {
    let probe = target.out_dir.join("probe.cpp");
    fs::write(&probe, "#include <concepts>\nstatic_assert(std::integral<int>);\n")?;
    let compiler = cc::Build::new().cpp(true).cargo_warnings(false).try_get_compiler();
    compiler
        .map_err(anyhow::Error::from)
        .and_then(|tool| run(tool.to_command().args(["-std=c++20", "-fsyntax-only"]).arg(&probe)))
        .context(
            "lorafuse needs a C++20 compiler. Install g++ 12 or later (Debian, Ubuntu: `apt \
             install g++`; macOS: `xcode-select --install`), or name one in CXX",
        )?;
    Ok(())
}

fn configure(build: &mut cc::Build, target: &Target) {
    println!("cargo::rerun-if-env-changed=LORAFUSE_DENY_WARNINGS");
    build.cpp(true).std("c++20").include("cpp").warnings(true).extra_warnings(true);
    build.warnings_into_errors(env::var_os("LORAFUSE_DENY_WARNINGS").is_some());
    // MLX's allocator class has other members without this, and the wheels are built with it.
    build.define("NDEBUG", None);
    if target.is_macos() && env::var_os("MACOSX_DEPLOYMENT_TARGET").is_none() {
        build.flag("-mmacosx-version-min=14.0");
    }
}

pub fn bridge(target: &Target, mlx: &Path) -> Result<()> {
    let mut build = cxx_build::bridge("src/mlx/ffi.rs");
    configure(&mut build, target);
    build.flag("-isystem").flag(mlx.join("include"));
    for name in ["runtime", "array", "primitive", "distributed"] {
        build.file(format!("cpp/{name}.cpp"));
    }
    Ok(build.try_compile("lorafuse_bridge")?)
}

pub fn kernels(target: &Target) -> Result<()> {
    let mut sets: Vec<(&str, &[&str])> = vec![("baseline", &[])];
    if target.arch == "x86_64" {
        sets.push(("avx2", &["-mavx2", "-mfma", "-mf16c"]));
        sets.push((
            "avx512",
            &["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
        ));
    }
    for (name, flags) in sets {
        let mut build = cc::Build::new();
        configure(&mut build, target);
        // Optimised in every profile. With no implicit contraction, each instruction set performs
        // the same roundings, and so writes the same bytes.
        build.opt_level(3).flags(["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]);
        build.flags(flags).define("LORAFUSE_KERNELS", name).file("cpp/kernel/kernel.cpp");
        build.try_compile(&format!("lorafuse_{name}"))?;
    }
    Ok(())
}
