name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on a self-hosted runner labelled "gpu"
        type: boolean
      npu:
        description: Also run on a self-hosted runner labelled "npu"
        type: boolean

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # The image has nvcc, so the CUDA library is compiled and its machine code checked.
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: apt-get update && apt-get install -y git make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run

  # Self-hosted runners are started by hand only, so that no pull request runs code on them.
  gpu:
    if: inputs.gpu
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: make test
      - run: .venv/bin/attn-dispatch check --device cuda --markdown "$GITHUB_STEP_SUMMARY"

  npu:
    if: inputs.npu
    runs-on: [self-hosted, npu]
    steps:
      - uses: actions/checkout@v4
      # The runner's own Python has the torch and torch-npu that match its CANN toolkit.
      - run: python3 -m venv --system-site-packages .venv && .venv/bin/pip install '.[ascend]'
      - run: .venv/bin/attn-dispatch check --backend ascend --markdown "$GITHUB_STEP_SUMMARY"
