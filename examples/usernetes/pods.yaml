# Two pods that each claim one RDMA adapter from dranet. pingpong.sh runs them.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma
spec:
  selectors:
    - cel: {expression: 'device.driver == "dra.net"'}
    - cel: {expression: 'device.attributes["dra.net"].?rdma.orValue(false)'}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: rdma-adapter
spec:
  spec:
    devices:
      requests:
        - name: adapter
          exactly: {deviceClassName: rdma, count: 1}
---
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Pod
    metadata: {name: ping}
    spec: &pod
      terminationGracePeriodSeconds: 0
      resourceClaims:
        - {name: adapter, resourceClaimTemplateName: rdma-adapter}
      containers:
        - name: main
          image: debian:12
          command:
            - sh
            - -ec
            - |
              command -v ibv_rc_pingpong || { apt-get update; apt-get install -y ibverbs-utils ibverbs-providers; }
              touch /tmp/ready
              exec sleep infinity
          startupProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 120
          resources:
            claims: [{name: adapter}]
  - apiVersion: v1
    kind: Pod
    metadata: {name: pong}
    spec: *pod
