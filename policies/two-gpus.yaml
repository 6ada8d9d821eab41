# GPUs 2 and 3, and the RDMA ports that sit beside them.
#
#   vsysfs check policies/two-gpus.yaml --host h100
#   vsysfs run policies/two-gpus.yaml -- lspci -t
version: 1
views:
  - name: two-gpus
    gpus: [2, 3]      # indexes in PCI order, as nvidia-smi counts on the host
    rdma: nearest
