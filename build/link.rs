//! Links MLX by its absolute path.
//!
//! An rpath given here would not reach the binaries of crates that depend on this one, but a
//! library does. So the linker is shown a stand-in whose recorded name is the path of the real
//! library. The stand-in is never loaded, and MLX's own files stay as they were shipped.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{Target, run};

pub fn mlx(target: &Target, tree: &Path) -> Result<()> {
    let folder = tree.join("lib");
    let library = folder.join(target.library_name());
    println!("cargo::rustc-link-search=native={}", target.out_dir.display());
    println!("cargo::rustc-link-lib=dylib=mlx_locator");
    if target.is_macos() {
        return text_stub(target, &library);
    }
    elf_stub(target, &library)?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dylib=mlx");
    Ok(())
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
    // The first two lines name the library itself. The wheel for macOS 26 has such a dependency.
    let needs = run(Command::new("otool").arg("-L").arg(library))?;
    ensure!(
        !needs.lines().skip(2).any(|line| line.contains("@rpath")),
        "{} needs other libraries by rpath, which binaries would not find; unset MLX_DIR",
        library.display()
    );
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
    Ok(fs::write(target.out_dir.join("libmlx_locator.tbd"), stub)?)
}
