# shellcheck shell=bash
# Where Nx and the models come from. Sourced by the other scripts.
#
# A stack is a set of applications to build and test against:
#   NAME   the installed applications under ~/.cache/rexla/stacks/NAME/
#   hex    the dependencies of mix.exs, from Hex
#   core   none: Rexla without its Nx layer

# shellcheck source=scripts/lib/toolchain.sh
source "$(dirname "${BASH_SOURCE[0]}")/toolchain.sh"

# shellcheck disable=SC2034 # for the scripts that source this
no_nx_reason="there is no Nx under $cache/stacks/, and it could not be fetched from Hex"

# on_stack STACK COMMAND...
on_stack() {
  local stack=$1 settings=(REXLA_OFFLINE=1)
  shift
  case $stack in
    hex) settings=(REXLA_OFFLINE=) ;;
    core) settings+=(ERL_LIBS=) ;;
    *) settings+=(ERL_LIBS="$cache/stacks/$stack") ;;
  esac
  (cd "$root" && env "${settings[@]}" MIX_BUILD_ROOT="$root/_build/$stack" "$@")
}

# stack_has STACK APPLICATION
stack_has() { [[ $1 == hex ]] || compgen -G "$cache/stacks/$1/$2/ebin" >/dev/null || compgen -G "$cache/stacks/$1/$2-*/ebin" >/dev/null; }

# Prints the stacks to use, a line each: REXLA_STACK, else those installed, else hex, else core.
stacks() {
  local folder found=
  if [[ ${REXLA_STACK-} ]]; then
    [[ $REXLA_STACK == core ]] || stack_has "$REXLA_STACK" nx || die "REXLA_STACK: no Nx in $cache/stacks/$REXLA_STACK"
    echo "$REXLA_STACK"
    return
  fi
  for folder in "$cache"/stacks/*; do
    if stack_has "${folder##*/}" nx; then
      echo "${folder##*/}"
      found=1
    fi
  done
  [[ $found ]] && return
  say "fetching Nx from Hex"
  if on_stack hex timeout 300 mix 'do' local.hex --force --if-missing + local.rebar --force --if-missing + deps.get >&2; then
    echo hex
  else
    echo core
  fi
}

# Prints the first stack that has Bumblebee, else the first stack.
richest_stack() {
  local all stack
  all=$(stacks) || exit
  for stack in $all; do
    stack_has "$stack" bumblebee && echo "$stack" && return
  done
  echo "${all%%$'\n'*}"
}

# Makes sure that REXLA_MODELS names a folder with MiniLM, downloading it from the Hugging Face hub
# if the variable is not set. Fails if the model cannot be had.
need_minilm() {
  local model=sentence-transformers/all-MiniLM-L6-v2 file
  if [[ ${REXLA_MODELS-} ]]; then
    [[ -d $REXLA_MODELS/$model ]] || die "REXLA_MODELS ($REXLA_MODELS) has no folder $model"
    REXLA_MODELS=$(cd "$REXLA_MODELS" && pwd)
    return
  fi
  for file in config.json tokenizer.json tokenizer_config.json special_tokens_map.json model.safetensors; do
    local path=$cache/models/$model/$file
    [[ -f $path ]] && continue
    say "downloading $model/$file into $cache/models"
    curl -fsSL --connect-timeout 20 --create-dirs -o "$path.part" "https://huggingface.co/$model/resolve/main/$file" || return
    mv "$path.part" "$path"
  done
  export REXLA_MODELS=$cache/models
}
