# Builds the wheels for each platform, tries them there, and keeps them as artifacts. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["*"]
  pull_request:
    paths: ["**/pyproject.toml", "**/Cargo.*", ".ci/wheels", ".github/workflows/wheels.yml"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include: # PyTorch has no wheels for Intel Macs.
          - { platform: linux-x86_64, runner: ubuntu-24.04 }
          - { platform: linux-aarch64, runner: ubuntu-24.04-arm }
          - { platform: macos-arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - uses: astral-sh/setup-uv@v6
        with:
          enable-cache: false
      - name: Build the Python packages
        run: for package in packages/*; do uv build "$package" --out-dir dist; done
      - name: Build fastdecode
        uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --sdist --manifest-path crates/fastdecode/Cargo.toml --out dist
          manylinux: "2_28"
          rust-toolchain: "1.95"
      - run: .ci/wheels --wheels dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.platform }}
          path: dist
          if-no-files-found: error
