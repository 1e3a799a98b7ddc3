# One image for the operator, the gateway and the agent. docs/guides/install.md says how to build it offline.
ARG BASE=docker.io/library/debian:trixie-slim

FROM --platform=linux/amd64 ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/*

FROM python AS firecracker
ARG FIRECRACKER_URL=https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz
ARG FIRECRACKER_SHA256=382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6
RUN python3 -c 'import sys, urllib.request; urllib.request.urlretrieve(sys.argv[1], "/release.tgz")' "$FIRECRACKER_URL" \
 && echo "$FIRECRACKER_SHA256  /release.tgz" | sha256sum --check \
 && tar -xzf /release.tgz -C /tmp --strip-components=1 \
 && install -m 0755 /tmp/firecracker-v*-x86_64 /firecracker \
 && install -m 0755 /tmp/jailer-v*-x86_64 /jailer

FROM python AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc kmod libc6-dev python3-venv zstd \
 && apt-get download "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')" \
 && dpkg --extract linux-image-*.deb /kernel
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY requirements.lock /source/
# Nothing is installed but what has passed the lock's hashes.
RUN python3 -m venv /opt/emberbox/venv \
 && /opt/emberbox/venv/bin/pip download --quiet --no-deps --require-hashes \
    --requirement /source/requirements.lock --dest /wheels
COPY . /source/
RUN /opt/emberbox/venv/bin/pip install --quiet --no-index --find-links /wheels /source \
 && /opt/emberbox/venv/bin/python -m emberbox_local.downloads.kernels \
    /kernel/boot/vmlinuz-* /kernel/usr/lib/modules/* /opt/emberbox/guest \
 && /opt/emberbox/venv/bin/pip uninstall --quiet --yes py-rattler pip

FROM python
# systemd is here for busctl, with which the agent learns that its node is shutting down.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
    e2fsprogs iptables mount nftables skopeo systemd util-linux xfsprogs \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 65532 --no-create-home --no-log-init emberbox
COPY --from=build /opt/emberbox /opt/emberbox
COPY --from=firecracker /firecracker /jailer /opt/emberbox/firecracker/
ENV PATH=/opt/emberbox/venv/bin:/usr/sbin:/usr/bin PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["emberbox", "doctor", "--node"]
