"""The plugin on a real terminal."""

import fcntl
import os
import select
import struct
import subprocess
import termios
from contextlib import suppress


class Terminal:
    def __init__(self, tenant, *arguments):
        self._timeout = tenant.timeout
        self._unread = b""
        self.fd, theirs = os.openpty()
        self.resize(24, 200)
        command = ["setsid", "--ctty", *tenant.command("sandbox", *arguments)]
        self.process = subprocess.Popen(
            command, env=tenant.environment, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, text):
        while text.encode() not in self._unread:
            assert self._read(), f"it ended without {text!r}: {self._unread!r}"
        self._unread = self._unread.partition(text.encode())[2]

    def finish(self):
        while self._read():
            pass
        self.process.wait(self._timeout)
        return self._unread.decode()

    def _read(self):
        assert select.select([self.fd], [], [], self._timeout)[0], f"silence after {self._unread!r}"
        data = b""
        with suppress(OSError):
            data = os.read(self.fd, 65536)
        self._unread += data
        return data
