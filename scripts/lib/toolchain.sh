# shellcheck shell=bash
# Finds Elixir and Rust, or installs them into the user's cache. Sourced by the other scripts.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rexla

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# at_least VERSION WANTED
at_least() { [[ $1 && $(printf '%s\n' "$1" "$2" | sort -V | head -n 1) == "$2" ]]; }

# Prints the name of a program that installs conda packages, fetching micromamba if there is none.
conda_program() {
  local own=$cache/tools/micromamba program platform
  for program in micromamba mamba conda "$own"; do
    type -P "$program" && return
  done
  case $(uname -sm) in
    'Linux x86_64') platform=linux-64 ;;
    'Linux aarch64') platform=linux-aarch64 ;;
    *) die "cannot install tools on $(uname -sm): put Elixir and Rust, or micromamba, on PATH" ;;
  esac
  say "installing micromamba as $own"
  curl -fsSL --create-dirs -o "$own.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform" ||
    die "cannot download micromamba: put it, or Elixir and Rust, on PATH"
  chmod +x "$own.part" && mv "$own.part" "$own" && echo "$own"
}

# conda_install FOLDER PACKAGE...
conda_install() {
  local folder=$1 program
  shift
  program=$(conda_program) || exit
  say "installing $* from conda-forge into $folder"
  rm -rf "$folder"
  "$program" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@" >&2 ||
    die "cannot install $*"
}

has_elixir() { at_least "$(elixir --short-version 2>/dev/null)" 1.19; }

need_elixir() {
  has_elixir && return
  export PATH=$cache/toolchain/bin:$PATH
  has_elixir || conda_install "$cache/toolchain" elixir=1.19 erlang=28
}

has_rust() { at_least "$(cargo --version 2>/dev/null | cut -d ' ' -f 2)" "$1" && type -P cc >/dev/null; }

rust_version() { sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml"; }

need_rust() {
  local wanted
  wanted=$(rust_version)
  has_rust "$wanted" && return
  export PATH=$cache/rust/bin:$PATH
  has_rust "$wanted" || conda_install "$cache/rust" "rust>=$wanted" c-compiler
}

# Elixir's file names and output need UTF-8, which a bare container does not set.
[[ ${LC_ALL:-${LANG-}} == *[Uu][Tt][Ff]* ]] || export LC_ALL=C.UTF-8
