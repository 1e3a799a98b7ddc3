"""An image of Debian with systemd and Docker."""

from emberbox_local.downloads import debian, images

NAME = f"image-machine-{debian.RELEASE}"
_PACKAGES = [
    *("systemd-sysv", "dbus", "docker.io", "docker-cli", "docker-buildx", "docker-compose", "iptables"),
    *("busybox-static", "rsync", "iputils-ping", "fuse3", "bindfs", "kmod", "procps", "iproute2"),
]


def layout():
    return images.installed(NAME, "Building an image with systemd and Docker", _PACKAGES)
