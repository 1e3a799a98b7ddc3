#!/bin/sh
# What an emulated node runs in place of the agent. Usage: kubelet.sh CONFIGURATION PROGRAMS
set -eu
PATH=$2:$PATH
mount --make-rshared /
# In place of kube-proxy, for the one Service that a pod uses.
nft 'table ip services { chain c { type nat hook output priority -100;
    ip daddr 198.51.100.1 tcp dport 443 dnat to 10.0.2.101:6443; }; }'
# As on most nodes, the data directory has no reflinks, so the agent makes its pool.
truncate -s 16G /var/lib/emberbox/ext4
mkfs.ext4 -q /var/lib/emberbox/ext4
mkdir -p /data
mount -o loop,noinit_itable /var/lib/emberbox/ext4 /data
containerd --config "$1/containerd.toml" --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
exec kubelet --config "$1/kubelet.json" --kubeconfig "$1/kubeconfig" --root-dir /var/lib/emberbox/kubelet \
    --cert-dir /run/kubelet --node-ip 10.0.2.15 --node-labels emberbox.dev/sandboxes=true
