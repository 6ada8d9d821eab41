# Dual-port Ethernet cards whose second port is a spare. A job gets one port for each GPU, never a spare,
# and also each port's partner, so that it can fail over by itself.
#
#   vsysfs check policies/failover.yaml --host h100
version: 1
views:
  - name: with-spare
    gpus: [0]
    rdma:
      link_layer: Ethernet
      exclude: ["*:00.1"]   # function 1 of each card
      nearest: 1
    failover: true
