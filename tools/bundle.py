#!/usr/bin/env python3
"""Build a program that uses lorafuse, and pack it so that it runs on other machines.

Run this in the program's crate. It writes FOLDER/NAME-VERSION-TARGET.tar.gz, which holds the
program, the MLX that it was linked with, and the licences. Further options go to `cargo build`.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
# What MLX may load from a Linux system, since every such system has it.
SYSTEM_LIBRARY = re.compile(r"ld-linux|lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


class BundleError(Exception):
    """A problem that the user can put right."""


@dataclass
class Build:
    program: Path
    version: str
    # The folder of each crate that was compiled, by its name and version.
    crates: dict[str, Path]


def run(*command: str | Path) -> str:
    if shutil.which(command[0]) is None:
        raise BundleError(f"`{command[0]}` is needed; install it")
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise BundleError(f"`{command[0]}` failed")
    return result.stdout


def copy(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, folder / source.name, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)


def build(name: str, options: list[str]) -> Build:
    cargo = os.environ.get("CARGO", "cargo")
    lines = run(cargo, "build", "--message-format=json-render-diagnostics", "--bin", name, *options)
    crates: dict[str, Path] = {}
    found = None
    for message in map(json.loads, lines.splitlines()):
        if message["reason"] != "compiler-artifact":
            continue
        # An id ends in `#name@version`, or in `/name#version`.
        crate, version = re.split("[/#@]", message["package_id"])[-2:]
        crates[f"{crate}-{version}"] = Path(message["manifest_path"]).parent
        if message["target"]["kind"] == ["bin"] and message["target"]["name"] == name:
            found = Path(message["executable"]), version
    if found is None:
        raise BundleError(f"cargo built no program named {name}")
    return Build(*found, crates)


def find_mlx(needed: list[str], name: str) -> Path:
    """The library that lorafuse's build linked by its absolute path."""
    for path in map(Path, needed):
        if path.is_absolute() and path.name == name:
            return path
    raise BundleError("the program does not load the MLX that lorafuse's build links")


def add_linux_libraries(program: Path, root: Path) -> Path:
    """Copy MLX beside the program, make the program load the copy, and return the wheel."""
    mlx = find_mlx(run("patchelf", "--print-needed", program).splitlines(), "libmlx.so")
    wheel = mlx.parents[2]
    # MLX finds its BLAS and LAPACK by a relative path, so the wheel's layout is kept.
    companions = wheel / "mlx_cpu.libs"
    for name in run("patchelf", "--print-needed", mlx).splitlines():
        if not SYSTEM_LIBRARY.match(name) and not (companions / name).exists():
            raise BundleError(f"{mlx} needs {name}; only MLX's wheel for the CPU can be packed")
    copy(mlx, root / "lib/mlx/lib")
    copy(companions, root / "lib")
    run("patchelf", "--replace-needed", mlx, "$ORIGIN/../lib/mlx/lib/libmlx.so", program)
    add_debian_licences(wheel, root / "licenses")
    return wheel


def add_macos_libraries(program: Path, root: Path) -> Path:
    """Copy MLX beside the program, make the program load the copy, and return the wheel."""
    listing = run("otool", "-L", program).splitlines()[1:]
    needed = [line.strip().rpartition(" (")[0] for line in listing]
    mlx = find_mlx(needed, "libmlx.dylib")
    for library in map(Path, needed):
        if library.parent == mlx.parent:
            copy(library, root / "lib")
            moved = f"@executable_path/../lib/{library.name}"
            run("install_name_tool", "-change", library, moved, program)
    copy(mlx.with_name("mlx.metallib"), root / "lib")
    if sys.platform == "darwin":
        run("codesign", "--force", "--sign", "-", program)
    return mlx.parents[2]


def add_debian_licences(wheel: Path, folder: Path) -> None:
    """The wheel has libraries from Ubuntu's packages, and names those but lacks their licences."""
    listing = next(wheel.glob("mlx_cpu-*.dist-info/sboms/*.json"), None)
    if listing is None:
        raise BundleError(f"{wheel} does not say where the libraries beside MLX come from")
    components = json.loads(listing.read_text())["components"]
    packages = {c["name"]: c["purl"] for c in components if c["purl"].startswith("pkg:deb/")}
    for package, source in packages.items():
        notice = Path("/usr/share/doc", package, "copyright")
        if not notice.is_file():
            raise BundleError(f"{notice} is missing; run `apt install {' '.join(packages)}`")
        copy(notice, folder / package)
        (folder / package / "SOURCE").write_text(f"The library comes from the package {source}\n")
        # A notice refers to the common licences instead of quoting them.
        for common in Path("/usr/share/common-licenses").iterdir():
            if str(common) in notice.read_text():
                copy(common, folder / package)


def add_licences(wheel: Path, crates: dict[str, Path], folder: Path) -> None:
    mlx = next(wheel.glob("mlx_*.dist-info/licenses/LICENSE"), None)
    if mlx is None:
        raise BundleError(f"{wheel} does not have MLX's licence; build with an MLX from a wheel")
    copy(mlx, folder / "mlx")
    for name, crate in crates.items():
        texts = [path for path in crate.iterdir() if LICENCE_FILE.match(path.name)]
        # A crate that has no text still names its licence and its authors.
        for path in texts or [crate / "Cargo.toml"]:
            copy(path, folder / "crates" / name)
    sysroot = Path(run("rustc", "--print", "sysroot").strip())
    for path in sysroot.glob("share/doc/rust*/COPYRIGHT-library.html"):
        copy(path, folder / "rust")


def for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def bundle(name: str, built: Build, target: str, folder: Path) -> Path:
    stem = f"{name}-{built.version}-{target}"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        root = Path(work, stem)
        copy(built.program, root / "bin")
        add_libraries = add_macos_libraries if "apple" in target else add_linux_libraries
        wheel = add_libraries(root / "bin" / name, root)
        add_licences(wheel, built.crates, root / "licenses")
        packed = Path(work, f"{stem}.tar.gz")
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(root, stem, filter=for_anyone)
        return packed.replace(folder / packed.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", help="the program, as for `cargo build --bin`")
    parser.add_argument("folder", type=Path, help="where the archive goes")
    parser.add_argument("--profile", default="release", help="cargo's profile (default: release)")
    parser.add_argument("--target", help="the target triple (default: this machine's)")
    args, options = parser.parse_known_args()
    options += ["--profile", args.profile, *(["--target", args.target] if args.target else [])]
    try:
        target = args.target or run("rustc", "--print", "host-tuple").strip()
        print(bundle(args.name, build(args.name, options), target, args.folder))
    except (BundleError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
