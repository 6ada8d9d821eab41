#!/usr/bin/env bash
# Installs what is missing, then runs `vsysfs demo` with these arguments.
set -euo pipefail
. "$(dirname "$0")/../scripts/prepare.sh"

install_packages "${product_packages[@]}"
install_project
exec "$venv/bin/python" -m vsysfs demo "$@"
