#!/usr/bin/env bash
# Installs Debian packages, as root, and keeps the services that they bring from being started or enabled.
set -euo pipefail

temporary=()
trap 'rm -f "${temporary[@]}"' EXIT

# Maintainer scripts ask this program before they start a service. An existing one is the machine's choice.
if [ ! -e /usr/sbin/policy-rc.d ]; then
    temporary+=(/usr/sbin/policy-rc.d)
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod 755 /usr/sbin/policy-rc.d
fi
# They enable a new unit only if systemd's presets allow it.
for folder in /run/systemd/{system,user}-preset; do
    mkdir -p "$folder"
    temporary+=("$folder/00-vsysfs-install.preset")
    echo 'disable *' >"$folder/00-vsysfs-install.preset"
done

export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
# A third party's broken source should not stop us: if ours is the broken one, the install says so.
apt-get -qq update || true
apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@" >/dev/null
