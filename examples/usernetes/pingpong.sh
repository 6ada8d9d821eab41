#!/bin/sh
# Starts the two pods of pods.yaml, prints the adapters that each one sees, and sends RDMA traffic between them.
# Neither is told which adapter to use. On RoCE, set GID_INDEX to that of the adapters' addresses.
set -eu
kubectl apply -f "$(dirname "$0")/pods.yaml" >&2
kubectl wait --for=condition=Ready --timeout=15m pod/ping pod/pong >&2
for pod in ping pong; do
    echo "$pod sees" $(kubectl exec "$pod" -- ls /sys/class/infiniband)
done

pingpong="ibv_rc_pingpong --gid-idx ${GID_INDEX:-0} --iters 100"
kubectl exec pong -- $pingpong >/dev/null &
# 4853 is the port on which it listens, in hex.
kubectl exec pong -- timeout 120 sh -c 'until grep -qs :4853 /proc/net/tcp /proc/net/tcp6; do sleep 1; done'
kubectl exec ping -- $pingpong "$(kubectl get pod pong -o 'jsonpath={.status.podIP}')"
wait $!
