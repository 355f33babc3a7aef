//! Compiles the C++: the bridge once, and the kernels once for each instruction set.

use std::path::{Path, PathBuf};
use std::{env, fs, path};

use anyhow::{Context, Result};

use crate::{Target, run};

/// The files in `cpp` that make up the bridge.
const BRIDGE: [&str; 7] =
    ["runtime", "streams", "memory", "array", "linalg", "block", "distributed"];

/// Compiles a little C++ to learn whether it can be.
fn probe(target: &Target, code: &str, includes: &[&Path]) -> Result<()> {
    let source = target.out_dir.join("probe.cpp");
    fs::write(&source, code)?;
    let mut build = cc::Build::new();
    let compiler = build.cpp(true).cargo_warnings(false).includes(includes).try_get_compiler()?;
    let mut command = compiler.to_command();
    run(command.args(["-std=c++20", "-c"]).arg(&source).arg("-o").arg(source.with_extension("o")))?;
    Ok(())
}

/// Fails early, and with the remedy, if there is no C++20 compiler.
pub fn check_compiler(target: &Target) -> Result<()> {
    probe(target, "#include <concepts>\nstatic_assert(std::integral<int>);\n", &[]).context(
        "lorafuse needs a C++20 compiler. Install g++ 12 or later (Debian, Ubuntu: `apt install \
         g++`; macOS: `xcode-select --install`), or name one in CXX",
    )
}

fn configure(build: &mut cc::Build, target: &Target) {
    println!("cargo::rerun-if-env-changed=LORAFUSE_DENY_WARNINGS");
    build.cpp(true).std("c++20").warnings(true).extra_warnings(true);
    build.warnings_into_errors(env::var_os("LORAFUSE_DENY_WARNINGS").is_some());
    // MLX's allocator class has other members without this, and the wheels are built with it.
    build.define("NDEBUG", None);
    if target.is_macos() && env::var_os("MACOSX_DEPLOYMENT_TARGET").is_none() {
        build.flag("-mmacosx-version-min=14.0");
    }
}

/// All the C++ that depends on MLX's headers, as one source file.
pub struct Bridge {
    source: PathBuf,
    /// The include folders that it needs, besides MLX's.
    includes: Vec<PathBuf>,
}

impl Bridge {
    pub fn generate(target: &Target) -> Result<Self> {
        let generated = cxx_build::bridge("src/mlx/ffi.rs");
        let mut text = String::from("#include \"lorafuse/cpp/version.h\"\n");
        for name in BRIDGE {
            text += &format!("#include \"lorafuse/cpp/{name}.cpp\"\n");
        }
        for file in generated.get_files() {
            text += &fs::read_to_string(file)?;
        }
        let source = target.out_dir.join("lorafuse_bridge.cpp");
        fs::write(&source, text)?;

        let compiler = generated.try_get_compiler()?;
        let includes = compiler.args().windows(2).filter(|pair| pair[0] == "-I");
        let includes = includes.map(|pair| path::absolute(&pair[1])).collect::<Result<_, _>>()?;
        Ok(Self { source, includes })
    }

    pub fn compile(&self, target: &Target, headers: &Path) -> Result<()> {
        probe(target, "#include \"cpp/version.h\"\n", &[headers, Path::new(".")]).with_context(|| {
            format!(
                "lorafuse cannot use the MLX in {}. Point MLX_DIR or LORAFUSE_MLX_INCLUDE at MLX \
                 0.30 to 0.32, or unset them to have a version fetched",
                headers.display()
            )
        })?;
        let mut build = cc::Build::new();
        configure(&mut build, target);
        build.includes(&self.includes).flag("-isystem").flag(headers).file(&self.source);
        Ok(build.try_compile("lorafuse_bridge")?)
    }

    /// Leaves the compiling to the build script of a crate that depends on this one, which reads
    /// `DEP_LORAFUSE_BRIDGE_SOURCE` and `DEP_LORAFUSE_BRIDGE_INCLUDE`. An MLX that is built along
    /// with that crate has no headers yet when this script runs.
    pub fn hand_over(&self) -> Result<()> {
        println!("cargo::metadata=source={}", self.source.display());
        println!("cargo::metadata=include={}", env::join_paths(&self.includes)?.display());
        Ok(())
    }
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
