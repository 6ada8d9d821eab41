# A Usernetes node that holds only its Slurm job's GPUs and the RDMA ports nearest to them.
# Each pod sees what it was granted of those, and a privileged pod, such as a device plugin, all of them.
#
#   cd usernetes && vsysfs install usernetes --policy .../examples/usernetes/policy.yaml
version: 1
limit:
  gpus: {from: slurm}       # under Flux: {from: flux}
  rdma: nearest
views:
  # It has no `match`, so no pod gets it. It is for `vsysfs mount`: see beside.yaml.
  - name: node
    gpus: all
    rdma: all
