//! Finds the MLX tree: the user's `MLX_DIR`, or the pinned wheel, fetched once per user.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use crate::{Target, run, variable};

/// One line of `vendor/mlx.pin`.
struct Wheel {
    package: &'static str,
    version: &'static str,
    platform: &'static str,
    sha256: &'static str,
}

fn pinned(target: &Target) -> Result<Wheel> {
    let is_musl = env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "musl");
    for line in include_str!("../vendor/mlx.pin").lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let [os, arch, package, version, platform, sha256] = fields[..]
            && (os, arch) == (&target.os, &target.arch)
            && !is_musl
        {
            return Ok(Wheel { package, version, platform, sha256 });
        }
    }
    bail!(
        "MLX has no wheel for {}. Build on Linux (x86_64 or aarch64, glibc 2.35 or later) or on \
         macOS 14 or later (Apple silicon), or build MLX yourself and set MLX_DIR",
        env::var("TARGET")?
    )
}

/// The absolute path of a folder that holds MLX's `include` and `lib`.
pub fn locate(target: &Target) -> Result<PathBuf> {
    let tree = match variable("MLX_DIR") {
        Some(given) => given,
        None => fetch(&pinned(target)?, target)?,
    };
    let library = tree.join("lib").join(target.library_name());
    for needed in [&library, &tree.join("include/mlx/mlx.h")] {
        ensure!(
            needed.is_file(),
            "{} is missing. MLX_DIR must be the `mlx` folder of an unpacked or pip-installed \
             wheel; if it is not set, delete {} and build again",
            needed.display(),
            tree.parent().unwrap_or(&tree).display()
        );
    }
    // If the tree is deleted, the next build fetches it again.
    println!("cargo::rerun-if-changed={}", library.display());
    Ok(tree.canonicalize()?)
}

/// Installed binaries load MLX from here, so it is a data folder and not a cache.
fn data_home() -> Result<PathBuf> {
    let usual =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
    let home = variable("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(usual)));
    Ok(home.context("there is no home folder to keep MLX in; set XDG_DATA_HOME")?.join("lorafuse"))
}

fn fetch(wheel: &Wheel, target: &Target) -> Result<PathBuf> {
    let home = data_home()?;
    let root = home.join(format!("mlx-{}-{}", wheel.version, &wheel.sha256[..12]));
    if !root.is_dir() {
        let lock = fs::create_dir_all(&home).and_then(|()| File::create(home.join("lock")));
        let lock = lock.with_context(|| {
            format!("cannot write to {}; set XDG_DATA_HOME or MLX_DIR", home.display())
        })?;
        lock.lock()?;
        // Another build may have fetched it while this one waited.
        if !root.is_dir() {
            let work = home.join("fetching");
            if work.exists() {
                fs::remove_dir_all(&work)?;
            }
            fs::create_dir(&work)?;
            download(wheel, &work)?;
            backdate(&work.join("tree/mlx/lib").join(target.library_name()))?;
            fs::rename(work.join("tree"), &root)?;
            fs::remove_dir_all(&work)?;
        }
    }
    Ok(root.join("mlx"))
}

/// Cargo watches the library. If it were newer than the start of this script, cargo would take it
/// for changed, and the next build would compile all the C++ again.
fn backdate(library: &Path) -> Result<()> {
    let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
    Ok(File::options().write(true).open(library)?.set_modified(long_ago)?)
}

/// Leaves the whole wheel in `work/tree`: the library finds its BLAS by a relative path.
fn download(wheel: &Wheel, work: &Path) -> Result<()> {
    let Wheel { package, version, platform, sha256 } = wheel;
    let python = || {
        let mut command = Command::new("python3");
        command.current_dir(work).arg("-m");
        command
    };
    run(python().args(["pip", "--version"])).context(
        "fetching MLX needs python3 with pip. Install it (Debian, Ubuntu: `apt install \
         python3-pip`; macOS: `xcode-select --install`), or set MLX_DIR to an unpacked MLX wheel",
    )?;
    fs::write(work.join("pin.txt"), format!("{package}=={version} --hash=sha256:{sha256}\n"))?;
    run(python()
        .args(["pip", "download", "--no-deps", "--only-binary=:all:", "--require-hashes"])
        .args(["--platform", platform, "--python-version", "3.12", "-r", "pin.txt"]))
    .with_context(|| {
        format!(
            "pip could not fetch {package} {version}. Check the network and pip's settings, or \
             set MLX_DIR to an unpacked MLX wheel"
        )
    })?;
    let file = format!("{}-{version}-py3-none-{platform}.whl", package.replace('-', "_"));
    run(python().args(["zipfile", "-e", &file, "tree"]))?;
    Ok(())
}
