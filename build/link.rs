//! Links MLX by its absolute path.
//!
//! An rpath given here would not reach the binaries of crates that depend on this one, but a
//! library does. So the linker is shown a stand-in whose recorded name is the path of the real
//! library. The stand-in is never loaded, and MLX's own files stay as they were shipped.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Target, run};

pub fn mlx(target: &Target, tree: &Path) -> Result<()> {
    let folder = tree.join("lib");
    let library = folder.join(target.library_name());
    if cfg!(feature = "preloaded-mlx") && !cfg!(feature = "cli") {
        // The system looks among the libraries that it has loaded before it searches.
        by_name(&folder);
        return Ok(());
    }
    println!("cargo::rustc-link-search=native={}", target.out_dir.display());
    if target.is_macos() {
        for companion in companions(&library)? {
            text_stub(target, &companion)?;
        }
        return text_stub(target, &library);
    }
    elf_stub(target, &library)?;
    println!("cargo::rustc-link-lib=dylib=mlx_locator");
    by_name(&folder);
    Ok(())
}

fn by_name(folder: &Path) {
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dylib=mlx");
}

/// ELF symbols are not tied to a library, so one symbol is enough: the bridge calls it, the real
/// library is loaded by path, and its own name then matches the plain `libmlx.so` dependency.
fn elf_stub(target: &Target, library: &Path) -> Result<()> {
    let source = target.out_dir.join("locator.cpp");
    fs::write(&source, "namespace mlx::core { const char* version() { return nullptr; } }\n")?;
    let mut command = cc::Build::new().cpp(true).try_get_compiler()?.to_command();
    command.args(["-shared", "-fPIC", "-nostdlib", "-Xlinker", "-soname", "-Xlinker"]).arg(library);
    run(command.arg(source).arg("-o").arg(target.out_dir.join("libmlx_locator.so")))?;
    Ok(())
}

/// Mach-O ties each symbol to its library, so the stand-in lists them all. A text stub has room
/// for a path of any length, which rewriting the library's install name would not.
fn text_stub(target: &Target, library: &Path) -> Result<()> {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', "''"));
    let symbols = run(Command::new("nm").args(["-g", "-U", "-j"]).arg(library))?;
    let symbols: Vec<_> = symbols.lines().map(quoted).collect();
    let stub = format!(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: {}\n\
         current-version: 0\ncompatibility-version: 0\n\
         exports:\n  - targets: [ arm64-macos ]\n    symbols: [ {} ]\n...\n",
        quoted(&library.to_string_lossy()),
        symbols.join(",\n      ")
    );
    let stem = library.file_stem().unwrap_or_default().to_string_lossy();
    let name = format!("{}_locator", stem.trim_start_matches("lib"));
    println!("cargo::rustc-link-lib=dylib={name}");
    Ok(fs::write(target.out_dir.join(format!("lib{name}.tbd")), stub)?)
}

/// The libraries beside this one that it names by rpath, as the wheel for macOS 26 names
/// `libjaccl.dylib`. Binaries have no rpath, so they load these by path too: the system looks
/// among the libraries that it has loaded before it searches.
fn companions(library: &Path) -> Result<Vec<PathBuf>> {
    let needs = run(Command::new("otool").arg("-L").arg(library))?;
    let names = needs.lines().filter_map(|line| line.trim().strip_prefix("@rpath/"));
    let paths = names.filter_map(|name| Some(library.with_file_name(name.split_once(" (")?.0)));
    // The list starts with the library's own name.
    Ok(paths.filter(|path| path != library).collect())
}
