# A pod that claims one IMEX channel, as a ComputeDomain's claim template would have it.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: channel
spec:
  selectors:
    - cel: {expression: 'device.driver == "compute-domain.nvidia.com"'}
    - cel: {expression: 'device.attributes["compute-domain.nvidia.com"].?id.orValue(0) == 1'}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: channel
spec:
  devices:
    requests:
      - {name: channel, exactly: {deviceClassName: channel}}
---
apiVersion: v1
kind: Pod
metadata:
  name: channel
spec:
  terminationGracePeriodSeconds: 0
  resourceClaims: [{name: channel, resourceClaimName: channel}]
  containers:
    - name: main
      image: debian:12
      resources: {claims: [{name: channel}]}
