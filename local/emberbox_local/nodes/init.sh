#!/busybox sh
# PID 1 of an emulated node. If a command fails the kernel panics, and QEMU exits.
set -eu

if [ $# -eq 0 ]; then
    /busybox mkdir -p /proc /sys /new
    /busybox mount -t proc proc /proc
    mount -t sysfs sys /sys
    # KVM keeps the TSC rate that it finds as it loads. On a busy machine the kernel's first estimate is
    # far off, and guests would get a clock that jumps, and checkpoints that no other boot can restore.
    while grep -q tsc-early /sys/devices/system/clocksource/*/current_clocksource; do sleep 0.1; done
    umount /sys
    for module in /modules/*.ko; do insmod "$module"; done
    # The jailer pivots its root, which the kernel does not allow in an initramfs.
    mount -t tmpfs -o mode=0755 root /new
    cp -a /busybox /init /etc /new
    cd /new
    mkdir -p dev proc sys run root var/tmp var/lib/emberbox tmp
    for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
    number=0
    while IFS= read -r path; do
        mkdir -p ".$path"
        mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 "share$number" ".$path"
        number=$((number + 1))
    done <etc/emberbox/shares
    mount -t proc proc proc
    exec switch_root /new /init run
fi

export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8
# QEMU emulates vector instructions slowly. Told that there are none, OpenSSL hashes three times as fast.
export OPENSSL_ia32cap='~0x1000020000000000:0'
mount -t devtmpfs dev /dev
ln -s /proc/self/fd/0 /dev/stdin
mount -t sysfs sys /sys
# This CPU cannot scale the TSC, so KVM would refuse a checkpoint from a boot that measured a lower rate.
echo 100000 >/sys/module/kvm/parameters/tsc_tolerance_ppm
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t xfs -o noatime /dev/vda /var/lib/emberbox
hostname -F /etc/hostname
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
# From here on the log should have everything, such as where a hung task is stuck.
echo 7 >/proc/sys/kernel/printk
set +e

# A request is a line with an id and a script in base64. The reply adds the exit status to the id.
serve_scripts() {
    stty raw -echo
    while read -r id script; do
        echo "$script" | base64 -d >/run/script
        /bin/sh /run/script </dev/null >/run/output 2>&1
        echo "$id $? $(base64 -w0 /run/output)"
    done
}

# As a kubelet would.
keep_agent_running() {
    while true; do
        /bin/sh /etc/emberbox/agent.sh &
        echo $! >/run/agent.pid
        wait $!
        # 1 is a refusal to start, which trying again would not fix.
        [ $? -eq 1 ] && poweroff -f
    done
}

# The pacemaker of emulated.py. An ordinary task could wait for the very timer that was lost.
chrt -f 1 cat /dev/hwrng >/dev/null &
serve_scripts <>/dev/ttyS1 >&0 &
keep_agent_running &
# In batches: a discard for each freed extent floods the emulated disk when a checkpoint is removed.
while sleep 600; do fstrim -m 1M /var/lib/emberbox; done &
# Waiting also reaps the VMMs, which the jailer leaves to PID 1.
wait
