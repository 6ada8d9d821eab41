# The tests' DRA driver. Like AWS's dranet it is not privileged, and is granted no device.
apiVersion: v1
kind: Pod
metadata:
  name: driver
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: debian:12
      command: [python3, -u, /usernetes/dra_driver.py]
      env: [{name: KUBECONFIG, value: /admin.conf}]
      volumeMounts:
        - {name: checkout, mountPath: /usernetes}
        - {name: kubeconfig, mountPath: /admin.conf}
        - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
        - {name: cdi, mountPath: /var/run/cdi}
  volumes:
    - {name: checkout, hostPath: {path: /usernetes}}
    - {name: kubeconfig, hostPath: {path: /etc/kubernetes/admin.conf}}
    - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
    - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
