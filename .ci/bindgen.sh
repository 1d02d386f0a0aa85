# shellcheck shell=bash
# What every job that builds a sys crate needs. They source this file.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/opsel-ci

not_run() {
  echo "NOT RUN: $*"
  exit 3
}

# bindgen loads libclang. On macOS, the command line tools have it.
find_libclang() {
  [[ $(uname -s) == Linux && -z ${LIBCLANG_PATH:-} ]] || return 0
  local pattern
  for pattern in '/usr/lib/llvm-*/lib/libclang-[0-9]*.so*' '/usr/lib*/libclang.so*'; do
    ! compgen -G "$pattern" >/dev/null || return 0
  done
  if [[ ! -e $cache/libclang/lib/libclang.so ]]; then
    command -v micromamba >/dev/null || not_run "this job needs libclang, or micromamba to install it"
    micromamba create -q -y -p "$cache/libclang" -c conda-forge libclang=19
  fi
  export LIBCLANG_PATH=$cache/libclang/lib
}
