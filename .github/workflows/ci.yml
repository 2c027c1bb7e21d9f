# Checks a commit with no GPU, and builds what a release is made of. It publishes nothing.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    name: Checks and manual
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # The oldest supported Python, which gets the oldest supported JAX.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for PyTorch and NVIDIA's wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install GoogleTest and clang
        run: sudo apt-get update -qq && sudo apt-get install -y -qq libgtest-dev clang-19 libclang-rt-19-dev
      - run: .ci/run
      - uses: actions/upload-artifact@v6
        with:
          name: manual
          path: build/site
          if-no-files-found: error

  packages:
    name: Wheels and sdist
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --upgrade 'pip>=25.1' && python -m pip install --group release
      - run: python -m build --sdist
      # From the sdist, so a file that it lacks fails the build.
      - run: python -m cibuildwheel --output-dir dist dist/cubind-*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: packages
          path: dist
          if-no-files-found: error
