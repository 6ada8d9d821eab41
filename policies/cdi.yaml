# The halves of an 8-GPU node as CDI devices. vsysfs grants their device nodes, through the runtime;
# the GPU driver's libraries are still the NVIDIA toolkit's job.
#
#   podman run --device vsysfs.io/view=first-half IMAGE
#
# Run `vsysfs cdi` to write the spec, and again after each change to this file.
version: 1
views:
  - name: first-half
    grant: true
    gpus: [0, 1, 2, 3]
    rdma: {link_layer: InfiniBand, nearest: 1}

  - name: second-half
    grant: true
    gpus: [4, 5, 6, 7]
    rdma: {link_layer: InfiniBand, nearest: 1}

  # Only adapters, with the nodes that ibstat and perfquery need. GPUs that something else grants stay.
  - name: fabric
    grant: true
    rdma: {link_layer: InfiniBand, vf: false}
    umad: true
