image:
  repository: ""  # required: where you pushed the image that the Containerfile builds
  tag: ""  # default: the chart's appVersion
  digest: ""  # such as sha256:...; takes the place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The policy, as a map or as text: --set-file policy=site.yaml.
# With none, each container sees exactly the devices that it was granted.
policy:
# The text of the policy's NCCL topology file: --set-file topology=topo.xml.
topology: ""
# Sets the policy's `audit`: decide and report, and change nothing.
audit: false
# Drivers and device plugins must see the whole node. This becomes the policy's first view.
skipNamespaces: [gpu-operator, nvidia-gpu-operator, network-operator, nvidia-network-operator]
# In these, only the containers that were granted no device are left alone. Not used if the policy has a `limit`.
skipNamespacesWithoutDevices: [kube-system]
# Further arguments of `vsysfs serve`.
extraArgs: []

# Nodes with an NVIDIA GPU: by the GPU operator's label, or by those of Node Feature Discovery.
# For all nodes: --set affinity=null.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}]
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
podLabels: {}

# The daemon never calls the API server. An account serves only to be admitted, as by OpenShift's constraints.
serviceAccount:
  create: false
  name: ""  # default: the release's name with `create`, and otherwise the namespace's default account
  annotations: {}

# The new pod takes the views over from the old one, so both must run at once.
# With maxSurge 0 or OnDelete, pods see the whole node from the old daemon's end until the new one's start.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0

# No limits: a daemon that is throttled or killed stalls /sys for every job on the node.
resources:
  requests:
    cpu: 100m
    memory: 256Mi

# The node's folder that holds nri.sock.
nriFolder: /var/run/nri

# Served on the node's address, with no authentication.
metrics:
  enabled: true
  port: 9479

# These two need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
