# The set-up that examples/demo.sh, tests/run.sh and .ci/run share. They source it; it needs bash.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VSYSFS_VENV:-$checkout/.venv}
umask 022 # the tests run the installed code as another user too

# pyfuse3 has no wheel, so pip compiles it.
product_packages=(fuse3 gcc libc6-dev libfuse3-dev libudev1 pkg-config python3-dev python3-venv)
test_packages=(
    busybox-static containernetworking-plugins crun git hwloc-nox ibverbs-providers ibverbs-utils
    infiniband-diags iproute2 libfabric-bin libibverbs-dev libopenmpi-dev lxcfs make openmpi-bin pciutils podman
    procps runc runsc slirp4netns systemd ucx-utils uidmap util-linux
)

fail() {
    echo "$0: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        local keep
        keep=$(compgen -e | grep -iE '^(CI|VSYSFS_.*|PYTEST_.*|PIP_.*|DEBIAN_MIRROR|.*_proxy)$' | paste -sd,) || true
        sudo ${keep:+"--preserve-env=$keep"} "$@"
    fi
}

can_be_root() {
    [ "$(id -u)" = 0 ] || command -v sudo >/dev/null
}

install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "$0: this is not Debian or Ubuntu; going on as if the equivalents of these were installed: $*" >&2
        return
    fi
    # What a package provides counts: Docker's containerd.io stands in for runc, and must not be replaced.
    local present name missing=()
    present=$(dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides}\n' | grep '^installed ' | tr -s ', ' '\n')
    for name; do
        grep -qxF "$name" <<<"$present" || missing+=("$name")
    done
    [ ${#missing[@]} = 0 ] && return
    can_be_root || fail "there is no sudo here; as root, run: apt-get install ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    as_root bash "$checkout/scripts/install-packages.sh" "${missing[@]}" >&2
}

# install_project [EXTRAS]: an editable install in $venv, repeated only if pyproject.toml or its place changed.
install_project() {
    local stamp=$venv/installed${1:+-$1} wanted
    wanted=$(cksum "$checkout/pyproject.toml")
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "vsysfs needs Python 3.11 or later (Debian 12, Ubuntu 24.04); this is $(/usr/bin/python3 -V)"
    echo "Installing vsysfs in $venv" >&2
    /usr/bin/python3 -m venv "$venv"
    (cd "$checkout" && "$venv/bin/python" -m pip install --quiet --editable ".${1:+[$1]}") >&2
    echo "$wanted" >"$stamp"
}
