#!/bin/sh
# What an emulated node runs in place of the agent. Usage: kubelet.sh CONFIGURATION PROGRAMS
set -eu
mount --bind /run /run
mount --make-rshared /
ln -s ../run /var/run
# As on most nodes, the data directory has no reflinks, so the agent makes its pool.
if [ ! -e /var/lib/emberbox/ext4 ]; then
    truncate -s 16G /var/lib/emberbox/ext4
    mkfs.ext4 -q /var/lib/emberbox/ext4
fi
mkdir -p /data /run/bin /etc/systemd/system
mount -o loop,noinit_itable /var/lib/emberbox/ext4 /data
for name in iptables ip6tables; do
    for suffix in '' -save -restore; do ln -s /usr/sbin/xtables-nft-multi /run/bin/$name$suffix; done
done
echo 1 >/proc/sys/net/ipv4/ip_forward
echo messagebus:x:100:100::/:/bin/false >>/etc/passwd
printf 'root:x:0:\nmessagebus:x:100:\n' >/etc/group
printf '[Login]\nInhibitDelayMaxSec=900\nNAutoVTs=0\n' >/etc/systemd/logind.conf

path=/run/bin:$2:$PATH
cd /etc/systemd/system
unit() {
    name=$1
    shift
    printf '%s\n' '[Unit]' DefaultDependencies=no "$@" >"$name"
}
service() {
    unit "$1.service" "After=$2" "Wants=$2" '[Service]' "ExecStart=$3" "Environment=PATH=$path" \
        StandardOutput=file:/dev/console Restart=on-failure RestartSec=3 Delegate=yes
}
unit dbus.socket '[Socket]' ListenStream=/run/dbus/system_bus_socket
service dbus dbus.socket "/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile"
service systemd-logind dbus.service /usr/lib/systemd/systemd-logind
echo BusName=org.freedesktop.login1 >>systemd-logind.service
service containerd dbus.service "$2/containerd --config $1/containerd.toml --log-level warn"
echo Type=notify TimeoutStartSec=600 | tr ' ' '\n' >>containerd.service
service kube-proxy dbus.service "$2/kube-proxy --kubeconfig $1/admin --cluster-cidr 10.244.0.0/24 --conntrack-max-per-core 0"
service kubelet "containerd.service systemd-logind.service" "$2/kubelet --config $1/kubelet.json \
    --kubeconfig $1/kubeconfig --root-dir /var/lib/emberbox/kubelet --cert-dir /run/kubelet --node-ip 10.0.2.15 \
    --node-labels emberbox.dev/sandboxes=true,node.kubernetes.io/instance-type=emulated"
service poweroff dbus.service "/busybox poweroff -f"
unit poweroff.target AllowIsolate=yes Wants=poweroff.service
unit default.target AllowIsolate=yes "Wants=kubelet.service kube-proxy.service"

# A kubelet hears of a shutdown from logind, which needs systemd as PID 1. It gets no unit but ours.
container=node SYSTEMD_UNIT_PATH=$PWD SYSTEMD_GENERATOR_PATH=/absent \
    unshare --pid --fork --mount-proc --propagation=unchanged /usr/lib/systemd/systemd || true
# The node then powers off.
exit 1
