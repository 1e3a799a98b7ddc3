"""Runs the real agent, starts it again at once when it ends, and can break it at any step.

A step is anything that the agent does to the disk, a VMM or the bucket. Steps are found by an audit hook and
by wrapping the few calls that have no audit event, so a new one in the agent's code is a step here too.

Usage: supervisor.py CONTROL_DIRECTORY CONFIG [--unprivileged]

In the control directory:
  fault   a symlink to "MODE NUMBER PID NONCE": that agent counts steps from when this appears, and at that
          one is killed (MODE "kill") or gets an error (MODE "ENOSPC" or "EIO"). In place of a NUMBER, a
          pattern picks the step by its name
  steps   the steps counted, one to a line
  hold    while it exists, no new agent starts
  host    JSON that overrides what the agent believes of its host
  pid     the agent's
  hashed  the number of bytes in each piece that has been hashed since this file was made, one to a line
  egress  likewise, each policy that has been set
  bound   likewise, each sandbox's name and the values that its VM was given
"""

import asyncio
import ctypes
import dataclasses
import errno
import hashlib
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from emberbox_agent import __main__ as agent
from emberbox_agent.images import isolation
from emberbox_agent.maintenance import store_guard
from emberbox_agent.network import uplink
from emberbox_agent.sharing import device
from emberbox_agent.store import usage
from emberbox_agent.vmm import api, host, interrupts, jail
from emberbox_api.schema import Model
from emberbox_node.bucket.client import Bucket

CONTROL = Path(sys.argv.pop(1))
AUDITED = {
    "os.rename",
    "os.link",
    "os.mkdir",
    "os.truncate",
    "os.remove",
    "shutil.rmtree",
    "subprocess.Popen",
}
FICLONE = 0x40049409
PR_SET_PDEATHSIG = 1


class Saboteur:
    def __init__(self):
        self.lock = threading.Lock()
        self.plan, self.count, self.last = None, 0, None
        self.log = os.open(CONTROL / "steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def step(self, name):
        with self.lock:
            try:
                plan = (CONTROL / "fault").readlink().name
            except FileNotFoundError:
                return
            mode, number, agent_pid, _ = plan.split()
            if int(agent_pid) != os.getpid():
                return
            if plan != self.plan:
                self.plan, self.count, self.last = plan, 0, None
            name = f"{name} in {callers()}"
            # A loop over a file's extents is one step, however many there are.
            if name == self.last:
                return
            self.count, self.last = self.count + 1, name
            os.write(self.log, f"{name}\n".encode())
            if not (int(number) == self.count if number.isdecimal() else re.search(number, name)):
                return
        if mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        code = getattr(errno, mode)
        raise OSError(code, os.strerror(code))

    def audit(self, event, arguments):
        creates = event == "open" and arguments[2] & os.O_CREAT and not isinstance(arguments[0], int)
        removes_nothing = event == "os.remove" and not os.path.lexists(arguments[0])
        within_rmtree = event == "os.remove" and arguments[1] not in (-1, None)
        clones = event == "fcntl.ioctl" and arguments[1] == FICLONE
        if creates or clones or (event in AUDITED and not within_rmtree and not removes_nothing):
            self.step("clone" if clones else event)

    def install(self):
        sys.addaudithook(self.audit)
        for name in ("fsync", "copy_file_range"):
            setattr(os, name, self.wrapped(name, getattr(os, name)))
        Bucket.put = self.wrapped_with_answer("put", Bucket.put)
        request = api.Firecracker._request

        async def counted_request(firecracker, method, path, *arguments, **options):
            if path.startswith(("/vm", "/snapshot", "/actions")):
                try:
                    self.step(f"{method} {path}")
                    answer = await request(firecracker, method, path, *arguments, **options)
                    self.step(f"answer to {method} {path}")
                except OSError as error:
                    raise api.VmmError(str(error)) from error
                return answer
            return await request(firecracker, method, path, *arguments, **options)

        api.Firecracker._request = counted_request

    def wrapped_with_answer(self, name, function):
        def call(bucket, path, *arguments):
            self.step(f"{name} {path}")
            function(bucket, path, *arguments)
            self.step(f"answer to {name} {path}")

        return call

    def wrapped(self, name, function):
        def call(*arguments):
            self.step(name)
            return function(*arguments)

        return call


def callers():
    frame, names = sys._getframe(), []
    while frame and len(names) < 4:
        if "emberbox_agent" in frame.f_code.co_filename:
            names.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(names)


class NoUplink:
    """It only notes each policy, in the control directory's `egress`."""

    inside, egress = 0, None

    def enforces(self, egress):
        return egress == self.egress

    async def enforce(self, egress):
        if egress != self.egress:
            note("egress", egress.model_dump_json(exclude_none=True))
        self.egress = egress

    def start_broker(self):
        bindings = self.credentials._bindings
        note("bound", json.dumps([self.credentials.audit._subject, bindings.values]))

    async def close(self):
        self.egress = None


def note(name, line):
    with suppress(FileNotFoundError):
        os.write(fd := os.open(CONTROL / name, os.O_WRONLY | os.O_APPEND), f"{line}\n".encode())
        os.close(fd)


def drop_needs_for_root():
    host.require_virtualisation = lambda: None
    device.Device.connect = lambda _: asyncio.sleep(0)
    uplink.Network.install = lambda _: None
    uplink.Network.adopt = lambda _, inside: os.close(inside) or NoUplink()
    uplink.Network.create = lambda *_: asyncio.sleep(0, NoUplink())
    store_guard.keep_stand_in = lambda _: asyncio.sleep(0)
    pretend_free_space()
    os.fchown = lambda *_: None
    interrupts.flush_work_queues = lambda: None
    jail.CGROUPS = CONTROL / "no-cgroups"
    jail.Jail.limit = jail.Jail.set_parent_weight = lambda *_: None
    if os.geteuid() != 0:
        isolation.namespace = no_namespace


@contextmanager
def no_namespace(_):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        yield isolation.Namespace([], proxy, {})


def pretend_host():
    if (overrides := CONTROL / "host").exists():
        read = host.Host.read
        host.Host.read = lambda path: dataclasses.replace(read(path), **json.loads(overrides.read_text()))


def pretend_free_space():
    """The control directory's link `free` points to a number of bytes."""
    measure, told = usage.free, CONTROL / "free"

    def free(*paths):
        try:
            return int(told.readlink().name)
        except FileNotFoundError:
            return measure(*paths)

    usage.free = free


def count_hashing():
    sha256, file_digest = hashlib.sha256, hashlib.file_digest

    hashlib.sha256 = lambda data=b"": note("hashed", len(data)) or sha256(data)
    hashlib.file_digest = lambda file, name: (
        note("hashed", os.fstat(file.fileno()).st_size) or file_digest(file, name)
    )


def build_models(parent):
    """Once here, and not again in each agent."""
    for model in parent.__subclasses__():
        model.model_rebuild()
        build_models(model)


def supervise():
    if "--unprivileged" in sys.argv:
        sys.argv.remove("--unprivileged")
        drop_needs_for_root()
        count_hashing()
    build_models(Model)
    while True:
        while (CONTROL / "hold").exists():
            time.sleep(0.01)
        if not (pid := os.fork()):
            (CONTROL / "pid.new").write_text(str(os.getpid()))
            (CONTROL / "pid.new").rename(CONTROL / "pid")
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            pretend_host()
            Saboteur().install()
            agent.main()
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) > 0:
            sys.exit("the agent refused to start")


supervise()
