#!/usr/bin/env bash
# Installs what is missing, then runs the benchmark as root with these arguments. See docs/performance.md.
set -euo pipefail
. "$(dirname "$0")/../scripts/prepare.sh"

install_packages "${product_packages[@]}" "${test_packages[@]}"
install_project test,lint
cd "$checkout"
"$venv/bin/python" -m compileall -q vsysfs # as an install does; root must leave no files here

# The simulated hosts go on a tmpfs, so that no disk slows the baseline down.
scratch=$(mktemp -d /tmp/vsysfs.XXX)
trap 'rmdir "$scratch"' EXIT
as_root unshare --mount sh -ec 'mount -t tmpfs -o mode=755 benchmark "$0"; TMPDIR=$0 exec "$@"' "$scratch" \
    "$venv/bin/python" -B -m tests.benchmark "$@"
