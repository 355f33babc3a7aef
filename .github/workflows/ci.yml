# Tests on each platform, and builds its release archive. A tag such as v1.2.3 drafts a release.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # Ubuntu 22.04 has the oldest glibc that MLX's wheels run on.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Install g++ 12
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq g++-12
          echo CXX=g++-12 >>"$GITHUB_ENV"
      - name: Test
        run: cargo test --locked
      - name: Build the archive
        run: .ci/dist dist
      - name: Fuse with the archive alone
        run: |
          rm -rf ~/.local/share/lorafuse ~/Library/Application\ Support/lorafuse
          mkdir "$RUNNER_TEMP/unpacked"
          tar -xzf dist/*.tar.gz --strip-components=1 -C "$RUNNER_TEMP/unpacked"
          cd examples/tiny
          lorafuse=$RUNNER_TEMP/unpacked/bin/lorafuse
          env -i "$lorafuse" fuse --model base --adapter adapter --output "$RUNNER_TEMP/fused"
          env -i "$lorafuse" verify --model base --adapter adapter --fused "$RUNNER_TEMP/fused"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*.tar.gz
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*.tar.gz
