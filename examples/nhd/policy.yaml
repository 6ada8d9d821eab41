# For nodes that Viasat's NHD scheduler fills. NHD uses no device plugin: it writes its choice into annotations,
# and a pod that is privileged reaches the devices by itself. This shows each such pod its share.
version: 1
views:
  - name: nhd
    match:
      privileged: true
      annotations: {sigproc.viasat.io/cfg_type: triad}
    gpus: {from: nhd}
    rdma: {from: nhd}
    failover: true  # the card's other port, which `dual_port` makes the backup
