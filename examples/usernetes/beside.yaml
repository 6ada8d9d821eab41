# A service beside the node that discovers the same devices as the node. Inside the job:
#
#   mkdir -p "$XDG_RUNTIME_DIR/node-view"
#   podman unshare vsysfs mount policy.yaml "$XDG_RUNTIME_DIR/node-view" --view node &
#
# Once that has printed its line, start Compose with this file as a further -f.
services:
  beside:
    image: ${BESIDE_IMAGE:?name the image of the service}
    network_mode: host
    environment:
      SYSTEMD_DEVICE_VERIFY_SYSFS: "0"
    volumes:
      - ${XDG_RUNTIME_DIR}/node-view/sys:/sys:ro
