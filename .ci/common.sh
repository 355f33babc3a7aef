# shellcheck shell=bash
# Shared by the scripts in this folder, which source it. It moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Everything that the scripts download is kept here.
tools=$PWD/target/ci-tools

export PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1

step() { printf '\n== %s\n' "$*"; }

fail() { echo "$*" >&2 && exit 1; }

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# Installs Debian packages, unless they are all there.
need_packages() {
  local installed
  installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed || true)
  if [ "$installed" -lt $# ]; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
  fi
}

# tools/bundle.py needs patchelf, and the licences of the libraries that come with MLX.
need_bundling_packages() {
  need_packages patchelf libblas3 liblapack3 libgfortran5
  if [ "$(uname -m)" = x86_64 ]; then need_packages libquadmath0; fi
}

# Installs conda-forge's packages in a folder, unless that was done before.
need_conda() {
  local folder=$1
  shift
  if [ ! -e "$folder/complete" ]; then
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "$@"
    touch "$folder/complete"
  fi
}

# Switches to a Rust that can build for the other platforms, which share one build folder.
use_cross_toolchain() {
  local version=1.96.0
  need_conda "$tools/rust-$version" --no-deps \
    rust{,-src,-std-x86_64-unknown-linux-gnu,-std-aarch64-apple-darwin}="$version"
  export PATH=$tools/rust-$version/bin:$PATH CARGO_TARGET_DIR=$PWD/target/cross
  # The first of these unlocks -Zbuild-std, and the others save time.
  export RUSTC_BOOTSTRAP=1 CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
}

# Installs the Python packages that the checks use.
need_python_tools() {
  python3 -m venv "$tools"
  "$tools/bin/pip" install --quiet -r .ci/requirements.txt
}

# Runs the conformance corpus with the given arguments, if there is one.
conformance() {
  local corpus=${LORAFUSE_CORPUS:-../shared/conformance}
  if [ -d "$corpus" ]; then
    "$tools/bin/python" -c 'import numpy' 2>/dev/null || need_python_tools
    "$tools/bin/python" "$corpus/check.py" "$@"
  else
    echo "Skipped: there is no corpus. Set LORAFUSE_CORPUS to its folder."
  fi
}

# Unpacks the wheel of a package, a version and a platform tag, and prints its `mlx` folder.
mlx_wheel() {
  local folder=$tools/wheels/$1-$2-$3
  if [ ! -d "$folder" ]; then
    rm -rf "$folder.part"
    python3 -m pip install --quiet --no-deps --no-compile --only-binary=:all: --platform "$3" \
      --python-version 3.12 --target "$folder.part" "$1==$2" >&2 || return
    mv "$folder.part" "$folder"
  fi
  echo "$folder/mlx"
}

# Passes if a command fails and its output has the given words.
refuses() {
  local words=$1 output
  shift
  if output=$("$@" 2>&1); then fail "This should have failed: $*"; fi
  grep -qF -- "$words" <<<"$output" || fail "This did not say '$words': $*"$'\n'"$output"
}
