name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  script:
    name: ${{ matrix.job }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { job: lint, os: ubuntu-24.04 }
          - { job: workflow, os: ubuntu-24.04 }
          - { job: cpu, os: ubuntu-24.04 }
          - { job: cpu, os: ubuntu-24.04-arm }
          - { job: serve, os: ubuntu-24.04 }
          - { job: package, os: ubuntu-24.04 }
          - { job: loom, os: ubuntu-24.04 }
          - { job: arm, os: ubuntu-24.04 }
          - { job: gpu, os: ubuntu-24.04 }
          - { job: gpu, os: macos-15 }
          - { job: swiftshader, os: ubuntu-24.04 }
          - { job: mlx, os: ubuntu-24.04 }
          - { job: mlx, os: macos-15 }
          - { job: mpi, os: ubuntu-24.04 }
          - { job: macos-cross, os: ubuntu-24.04 }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3
      - run: rustup toolchain install 1.94 --profile default && rustup default 1.94
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.job }}
          workspaces: ${{ (matrix.job == 'gpu' || matrix.job == 'swiftshader') && '. -> target/gpu' || '.' }}
      # Ubuntu lets only root make the namespaces that this job needs.
      - if: matrix.job == 'mpi'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # Run directly, a script that cannot run exits 3, so its job is never green.
      - run: bash .ci/jobs/${{ matrix.job }}
      # A run that failed has evidence too. Committing these files gives matrix.md its Metal column.
      - if: ${{ !cancelled() && runner.os == 'macOS' && hashFiles('target/metal-lane/**') != '' }}
        uses: actions/upload-artifact@v7
        with:
          name: metal-lane
          path: target/metal-lane
      - if: ${{ !cancelled() && runner.os == 'macOS' && hashFiles('target/gpu-lane/**') != '' }}
        uses: actions/upload-artifact@v7
        with:
          name: gpu-lane
          path: target/gpu-lane

  # Hosted runners have no TT-NN. Set the repository variable to the label of a runner whose environment names an SDK.
  tenstorrent:
    if: vars.TENSTORRENT_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.TENSTORRENT_RUNNER }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - run: bash .ci/jobs/tenstorrent
