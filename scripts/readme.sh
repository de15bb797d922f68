# Sourced by check-readme and check-install: makes the folder $work, and runs the README's blocks.
#
#   the first block   the install command
#   the next two      examples that need no extras
#   the others        examples that need the extras and examples/
#   the last block    ./scripts/demo and ./scripts/test
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

unset PYTHONPATH  # it may lead to a checkout
export HF_DATASETS_CACHE=$work/cache
echo torch==2.13.0 >"$work/constraints"  # or pip takes a CUDA build of several gigabytes

# read_blocks README: saves each `sh` and `python` block as a file, and sorts the files as above.
read_blocks() {
  mkdir "$work/blocks"
  awk -v folder="$work/blocks" '
    $0 == "```" { file = "" }
    file { print > file }
    /^```(sh|python)$/ { file = sprintf("%s/%02d.%s", folder, ++seen, substr($0, 4)) }
  ' "$1"
  local blocks=("$work"/blocks/*)
  local last=$((${#blocks[@]} - 1))
  install_block=${blocks[0]}
  base_examples=("${blocks[@]:1:2}")
  extra_examples=("${blocks[@]:3:last-3}")
  scripts_block=${blocks[last]}
}

# with_constraints COMMAND...: pip is quiet in this command, and obeys $work/constraints.
with_constraints() {
  PIP_QUIET=1 PIP_CONSTRAINT=$work/constraints "$@"
}

# run_examples BLOCK...: runs each block as it is typed.
run_examples() {
  local block
  for block in "$@"; do
    case $block in
      *.sh) bash -ex "$block" ;;
      *.python) python "$block" ;;
    esac
  done
}

trains() {
  grep --quiet '\.train()' "$1"
}

# run_extra_examples: the example that trains runs under `arrowpack run`, which must print its report.
run_extra_examples() {
  local block
  : >"$work/log"
  for block in "${extra_examples[@]}"; do
    if trains "$block"; then
      arrowpack run python "$block" >>"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
    else
      run_examples "$block"
    fi
  done
  grep train_loss "$work/log"
  grep -i computed "$work/log"
  arrowpack verify examples/chats.jsonl packed/
}
