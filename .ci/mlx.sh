# shellcheck shell=bash
# What the lanes `mlx` and `macos-cross` both install. They source this file.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/opsel-ci
mlx_version=$(sed -n 's/.*const VERSION: &str = "\(.*\)";/\1/p' sys/mlx-shim-sys/build.rs)

not_run() {
  echo "NOT RUN: $*"
  exit 3
}

# unpack_wheel NAME VERSION [PIP OPTION]...: unpacks one wheel, once, into $cache/NAME-VERSION.
unpack_wheel() {
  local folder=$cache/$1-$2 requirement=$1==$2
  shift 2
  [[ ! -d $folder ]] || return 0
  python3 -m pip --version >/dev/null 2>&1 || not_run "this lane needs python3 with pip"
  rm -rf "$folder.part"
  python3 -m pip install -q --no-deps --no-compile --only-binary :all: --target "$folder.part" "$@" "$requirement"
  mv "$folder.part" "$folder"
}

# bindgen loads libclang. On macOS, the command line tools have it.
find_libclang() {
  [[ $(uname -s) == Linux && -z ${LIBCLANG_PATH:-} ]] || return 0
  local pattern
  for pattern in '/usr/lib/llvm-*/lib/libclang-[0-9]*.so*' '/usr/lib*/libclang.so*'; do
    ! compgen -G "$pattern" >/dev/null || return 0
  done
  if [[ ! -e $cache/libclang/lib/libclang.so ]]; then
    command -v micromamba >/dev/null || not_run "this lane needs libclang, or micromamba to install it"
    micromamba create -q -y -p "$cache/libclang" -c conda-forge libclang=19
  fi
  export LIBCLANG_PATH=$cache/libclang/lib
}
