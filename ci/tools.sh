# Sourced by the scripts that test other Pythons and systems. They need Debian on x86-64, and micromamba.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

apt_install() { # packages
  dpkg -s "$@" &>/dev/null && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

conda_create() { # folder, arguments for micromamba
  [[ -d $1 ]] || micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$PWD/$1" "${@:2}"
}

# Installs anymlp's dependencies and pytest for another system. pip would evaluate the markers for this one.
cross_install() { # site-packages, platform, Python's version, further arguments for uv
  conda_create .venv-uv uv
  .venv-uv/bin/uv pip install --quiet --target "$1" --python-platform "$2" --python-version "$3" \
    --python python3 --only-binary :all: --requirements pyproject.toml pytest pytest-xdist hypothesis array-api-strict "${@:4}"
}
