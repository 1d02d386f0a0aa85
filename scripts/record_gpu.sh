#!/usr/bin/env bash
# Records this machine's GPU as the matrix's column `gpu`, and times it on SmolLM2-135M and on each MODEL that is given.
# Usage: scripts/record_gpu.sh [MODEL]...
set -euo pipefail
models=()
for model in HuggingFaceTB/SmolLM2-135M-Instruct "$@"; do
  [[ ! -e $model || $model == /* ]] || model=$PWD/$model
  models+=("$model")
done
cd "$(dirname "$0")/.."

opsel() { cargo run --release --locked -q --features gpu -- "$@" --device gpu --device-opt adapter=hardware; }

# A speed counts only beside a column that passes.
opsel matrix
mkdir -p matrix/speed
for model in "${models[@]}"; do
  file=matrix/speed/gpu-$(basename "$model").json
  opsel bench "$model" --json | tee "$file.part"
  mv "$file.part" "$file"
done
echo "Commit matrix.md and matrix/."
