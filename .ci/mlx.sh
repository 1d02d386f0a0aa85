# shellcheck shell=bash
# What the jobs `mlx` and `macos-cross` both install. They source this file.
source .ci/bindgen.sh
mlx_version=$(sed -n 's/.*const VERSION: &str = "\(.*\)";/\1/p' sys/mlx-shim-sys/build.rs)

# unpack_wheel NAME VERSION [PIP OPTION]...: unpacks one wheel, once, into $cache/NAME-VERSION.
unpack_wheel() {
  local folder=$cache/$1-$2 requirement=$1==$2
  shift 2
  [[ ! -d $folder ]] || return 0
  python3 -m pip --version >/dev/null 2>&1 || not_run "this job needs python3 with pip"
  rm -rf "$folder.part"
  python3 -m pip install -q --no-deps --no-compile --only-binary :all: --target "$folder.part" "$@" "$requirement"
  mv "$folder.part" "$folder"
}
