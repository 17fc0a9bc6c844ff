# shellcheck shell=bash disable=SC2034,SC2154
# Builds for other systems than this x86-64 Linux, with tools from conda-forge. Source toolchain.sh first.

# The oldest glibc that a prebuilt library runs with.
glibc=2.28
arm=aarch64-unknown-linux-gnu

[[ $(uname -sm) == 'Linux x86_64' ]] || die "this needs x86-64 Linux, not $(uname -sm)"

# tool ARCHITECTURE NAME: prints the path of gcc, strip or the like, installing them if need be.
tool() {
  local folder=$cache/tools/gcc-$1-glibc-$glibc platform=linux-${1/x86_64/64}
  [[ -x $folder/bin/$1-conda-linux-gnu-$2 ]] ||
    conda_install "$folder" "gcc_impl_$platform=14" "sysroot_$platform=$glibc"
  echo "$folder/bin/$1-conda-linux-gnu-$2"
}

# Cargo judges freshness by file times, which mean nothing between checkouts. So these builds use a
# copy of the sources, in which a file is written only when its contents change.
cross=$cache/cross

copy_sources() {
  local wanted file
  wanted=$(cd "$root" && find Cargo.toml Cargo.lock docs native -path native/sim -prune -o -type f -print | sort)
  mkdir -p "$cross/source"
  (cd "$cross/source" && find . -type f -printf '%P\n' | sort | comm -23 - <(echo "$wanted") | xargs -rd '\n' rm &&
    find . -mindepth 1 -type d -empty -delete)
  while read -r file; do
    cmp -s "$root/$file" "$cross/source/$file" || install -D -m 644 "$root/$file" "$cross/source/$file"
  done <<<"$wanted"
}

# Readies cross_cargo, and holds its folder until the script ends.
need_cross() {
  local version
  version=$(rust_version)
  cross_rust=$cache/tools/rust-$version
  mkdir -p "$cross"
  exec {cross_lock}>"$cross/lock"
  flock "$cross_lock"
  [[ -x $cross_rust/bin/cargo ]] || conda_install "$cross_rust" "rust=$version" "rust-src=$version"
  host_linker=$(tool x86_64 gcc)
  arm_linker=$(tool aarch64 gcc)
  copy_sources
}

# cross_cargo ARGS: flags from the environment, such as a processor to build for, are left out.
# The standard library is built from its source, as not every version has a package for every target.
cross_cargo() {
  (cd "$cross/source" && PATH=$cross_rust/bin:$PATH CARGO_TARGET_DIR=$cross/target CARGO_ENCODED_RUSTFLAGS='' \
    RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_unwind,test \
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$host_linker \
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$arm_linker cargo "$@")
}
