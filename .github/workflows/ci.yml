name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lane:
    name: ${{ matrix.lane }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { lane: lint, os: ubuntu-24.04 }
          - { lane: workflow, os: ubuntu-24.04 }
          - { lane: cpu, os: ubuntu-24.04 }
          - { lane: cpu, os: ubuntu-24.04-arm }
          - { lane: arm, os: ubuntu-24.04 }
          - { lane: mlx, os: ubuntu-24.04 }
          - { lane: mlx, os: macos-15 }
          - { lane: macos-cross, os: ubuntu-24.04 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.94 --profile default && rustup default 1.94
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.lane }}
      # Run directly, a lane that cannot run exits 3, so its job is never green.
      - run: bash .ci/lanes/${{ matrix.lane }}

  # Hosted runners have no TT-NN. Set the repository variable to the label of a runner whose environment names an SDK.
  tenstorrent:
    if: vars.TENSTORRENT_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.TENSTORRENT_RUNNER }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/lanes/tenstorrent
