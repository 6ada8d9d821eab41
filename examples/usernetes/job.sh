#!/bin/sh
# A one-node cluster that lives as long as a Slurm job. After `vsysfs install usernetes`, in that checkout:
#
#   sbatch .../examples/usernetes/job.sh sh -c 'kubectl apply -f dranet.yaml && .../examples/usernetes/pingpong.sh'
#
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
set -eu
trap 'make down-v' EXIT
# The node would outlive a job that is cancelled or runs out of time: a signal alone does not run that trap.
trap 'exit 129' HUP; trap 'exit 130' INT; trap 'exit 143' TERM

# `make up` must run inside the job: it hands SLURM_JOB_GPUS to the node.
make up
# It returns while the node still boots, and kubeadm needs containerd.
tries=0
until echo 'systemctl start containerd; exit' | make -s shell >/dev/null; do
    [ $((tries += 1)) -lt 60 ] || { echo "containerd does not start in the node; see \`make logs\`" >&2; exit 1; }
    sleep 1
done
make kubeadm-init install-flannel kubeconfig
export KUBECONFIG="$PWD/kubeconfig"
kubectl taint nodes --all node-role.kubernetes.io/control-plane-
kubectl wait --for=create --timeout=5m serviceaccount/default  # no pod is admitted before that
"$@"
