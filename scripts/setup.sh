# Sourced by the other scripts: makes .venv if need be, and defines `install`.
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
    echo "arrowpack needs Python 3.10 or later. Set PYTHON to one." >&2
    exit 1
  }
  "$python" -m venv .venv
fi

# install [EXTRAS]: the project with these extras, unless pyproject.toml is as it was last time.
install() {
  local stamp=".venv/installed-${1:-base}"
  cmp -s pyproject.toml "$stamp" && return
  echo "Installing arrowpack${1:+[$1]} into .venv" >&2
  .venv/bin/pip install --quiet --editable ".${1:+[$1]}"
  cp pyproject.toml "$stamp"
}
