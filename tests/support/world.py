"""Hosts that a test makes inside an emulated node."""

import base64
import shlex
import sys
from pathlib import Path

from tests.doubles import internet
from tests.doubles import provider as server
from tests.support import provider

PYTHON = Path(sys.executable).resolve()


class World:
    def __init__(self, node):
        self.node, self._lines_seen = node, 0
        source = base64.b64encode(Path(internet.__file__).read_bytes()).decode()
        node.run(f"""
            set -e
            echo {source} | base64 -d > /run/internet.py
            : > /run/world.log
            exec >/dev/null
            unshare --net {PYTHON} -IS /run/internet.py /run/world.log 2>&1 &
            echo $! > /run/world.pid
            until grep -q ready /run/world.log; do kill -0 $!; sleep 0.5; done
            {internet.WIRING.format(world="/proc/$!/ns/net")}""")
        self.seen()

    def seen(self):
        lines = self.node.run("cat /run/world.log").splitlines()[self._lines_seen :]
        self._lines_seen += len(lines)
        return lines

    def start_provider(self):
        """Return its log."""
        files = (f"echo {shlex.quote(text)} > {name}" for name, text in provider.identities().items())
        self.node.run(f"""
            set -e
            rm -rf /run/provider; mkdir /run/provider; cd /run/provider; {"; ".join(files)}
            exec >/dev/null
            nsenter --net=/proc/$(head -1 /run/world.pid)/ns/net \\
                {PYTHON} -IS {server.__file__} $PWD {" ".join(provider.ADDRESSES)} 2>&1 &
            echo $! >> /run/world.pid
            until [ -e requests.log ]; do kill -0 $!; sleep 0.5; done""")
        return provider.Log(lambda: self.node.run("cat /run/provider/requests.log"))

    def close(self):
        self.node.run("ip link delete to-world; kill $(cat /run/world.pid)")
