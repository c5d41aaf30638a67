#!/bin/sh
# Usage: sh scripts/create_venv.sh DIRECTORY [PYTHON]
#
# Ensures that DIRECTORY is a virtual environment in which the dependencies have wheels. Without
# PYTHON, it takes the version in .python-version, then 3.13, then 3.12, then a download by uv.
set -eu

venv=${1%/}
requested=${2:-}
preferred_version=$(cat "$(dirname "$0")/../.python-version")
pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")

fail() {
  echo "$1" >&2
  exit 1
}

# Prints the version of interpreter $1, if it is 3.12 or later and has module $2.
get_version() {
  "$1" -c "import sys, $2; sys.version_info < (3, 12) or print('%d.%d' % sys.version_info[:2])" \
    2>/dev/null || true
}

# Moves an existing environment away, since it may hold packages that a user has added.
move_venv_aside() {
  if [ -f "$venv/pyvenv.cfg" ]; then
    backup=$(mktemp -d "$venv-old.XXXXXX")
    mv "$venv" "$backup"
    echo "$venv is incomplete or has another Python version, so it moves to $backup" >&2
  elif [ -e "$venv/bin/python" ]; then
    fail "$venv has an unsuitable Python and is not a virtual environment: choose another VENV"
  fi
}

create_with() {
  move_venv_aside
  "$1" -m venv "$venv"
  exit
}

interpreter=
case $requested in
  "") versions="$preferred_version 3.13 3.12" ;;
  python3.1[2-9]) versions=${requested#python} ;;
  *)
    interpreter=$requested
    versions=$(get_version "$interpreter" ensurepip)
    [ -n "$versions" ] || fail "PYTHON=$requested must be Python 3.12 or later, with venv and pip"
    ;;
esac

existing_version=$(get_version "$venv/bin/python" pip)
for version in $versions; do
  if [ "$version" = "$existing_version" ]; then exit; fi
done
# A newer Python will do where h5py, the dependency without a wheel for it, is installed.
if [ -z "$requested" ] && [ -n "$(get_version "$venv/bin/python" h5py)" ]; then exit; fi

if [ -n "$interpreter" ]; then create_with "$interpreter"; fi

# pyenv's shims fail if it lacks the version in .python-version. This setting makes them run the
# system's interpreters, and pyenv's own are found by their paths.
export PYENV_VERSION=system
for version in $versions; do
  for candidate in "python$version" python3 python \
    "$pyenv_root/versions/$version"/bin/python \
    "$pyenv_root/versions/$version".*[0-9]/bin/python; do
    if [ "$(get_version "$candidate" ensurepip)" = "$version" ]; then create_with "$candidate"; fi
  done
done

version=${versions%% *}
if uv --version >/dev/null 2>&1; then
  move_venv_aside
  exec uv venv --seed --no-project --python "$version" "$venv"
fi
fail "Install Python $version (on Debian or Ubuntu also python$version-venv) or uv, and run make again"
