apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
skipPhases: [preflight, addon]  # no pod here needs a Service or DNS
patches: {directory: /usernetes/patches}
timeouts: {controlPlaneComponentHealthCheck: 20m, kubeletHealthCheck: 20m, kubernetesAPICall: 5m}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.0  # only the images' tag
imageRepository: localhost
controlPlaneEndpoint: node:6443
encryptionAlgorithm: ECDSA-P256  # RSA keys take long to make under emulation
apiServer:
  certSANs: [127.0.0.1]
  extraArgs:
    - {name: enable-priority-and-fairness, value: "false"}
    - {name: watch-cache, value: "false"}
controllerManager:
  extraArgs:
    - {name: leader-elect, value: "false"}
scheduler:
  extraArgs:
    - {name: leader-elect, value: "false"}
etcd:
  local: {imageTag: 3.4.16}  # conda-forge's, which lacks the options of later ones
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
failSwapOn: false
makeIPTablesUtilChains: false
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
localStorageCapacityIsolation: false
runtimeRequestTimeout: 10m
