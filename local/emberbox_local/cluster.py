"""Bringing a whole cluster up and down."""

import json
import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from emberbox_api.sandbox import Phase
from emberbox_api.schema import Model
from emberbox_api.status import ConditionType, PlacedStatus, Reason
from emberbox_local import manifests, system, templates
from emberbox_local.bucket import LocalBucket
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.downloads import control_plane, debian, firecracker, images, seaweedfs
from emberbox_local.home import locked
from emberbox_local.nodes.emulated import EmulatedNode
from emberbox_local.nodes.native import NativeNode
from emberbox_local.nodes.node import Node, peer_port_name
from emberbox_local.registry import Registry
from emberbox_local.shell import SEARCH_PATH, LocalError, run_as_root, say, step, uninterrupted, wait_until
from emberbox_node.client import AgentCallError

_FORMAT = 1
_BASE_IMAGE = "emberbox.local/base"
_UPLOAD_SECONDS = 300
_RESUME_SECONDS = 900


class ClusterConfig(Model):
    format: int = _FORMAT
    nodes: int
    native: bool
    offline: bool
    has_base_image: bool = False


class Cluster:
    def __init__(self, directory: Path) -> None:
        self.dir = ClusterDir(directory)
        self.control_plane = ControlPlane(self.dir)
        self.registry = Registry(self.dir)
        self.bucket = LocalBucket(self.dir)
        self._config_file = directory / "cluster.json"

    @property
    def config(self) -> ClusterConfig | None:
        if not self._config_file.exists():
            return None
        fields = json.loads(self._config_file.read_text())
        if fields["format"] != _FORMAT:
            raise LocalError(f"a newer Emberbox made the cluster in {self.dir.path}: upgrade to use it")
        return ClusterConfig.model_validate(fields)

    @property
    def nodes(self) -> list[Node]:
        config = self.config
        return (
            [
                NativeNode(self.dir, number)
                if config.native
                else EmulatedNode(self.dir, number, config.offline)
                for number in range(1, config.nodes + 1)
            ]
            if config
            else []
        )

    def environment(self) -> dict[str, str]:
        return {**self.control_plane.environment(), "PATH": f"{self.dir.bin}:{SEARCH_PATH}"}

    def up(
        self, nodes: int | None = None, offline: bool = False, bucket: bool = False, e2b: bool = False
    ) -> None:
        """Start the cluster, by default with as many nodes as before. A failure leaves nothing running."""
        with locked(self.dir.path):
            before = self.config
            count = nodes or (before.nodes if before else 1)
            if before and count < before.nodes:
                raise LocalError(
                    f"this cluster has {before.nodes} nodes. For fewer, `emberbox down --purge` first"
                )
            bucket = bucket or self.bucket.exists
            e2b = e2b or bool(before and before.has_base_image)
            wanted = (count, offline, e2b)
            if (
                before
                and (before.nodes, before.offline, before.has_base_image) == wanted
                and self._is_up(bucket)
            ):
                say("The cluster is already up.")
                return
            system.require_tools()
            binaries = firecracker.find()
            config = ClusterConfig(
                nodes=count, native=_choose_native(before, binaries), offline=offline, has_base_image=e2b
            )
            programs, files, layouts = control_plane.programs(), debian.files(), images.layouts()
            layouts |= {"base": images.base()} if e2b else {}
            s3_server = seaweedfs.program() if bucket else None
            self._stop(pause=True)
            self.dir.create()
            self._config_file.write_text(config.model_dump_json())
            try:
                if s3_server:
                    self.bucket.start(s3_server)
                self._start(programs, files, layouts, binaries)
            except BaseException:
                with uninterrupted():
                    # A new cluster has no sandbox, and an old one's may have resumed already.
                    self._stop(pause=before is not None)
                raise

    def build_templates(self) -> None:
        templates.build(self.dir.kubeconfig, _BASE_IMAGE)

    def down(self, purge: bool = False, force: bool = False, pause: bool = True) -> None:
        with locked(self.dir.path), uninterrupted():
            self._stop(pause and not purge, force)
            if purge and self.dir.path.exists():
                for node in self.nodes:
                    node.purge()
                shutil.rmtree(self.dir.path)

    def _start(
        self, programs: Path, files: Path, layouts: dict[str, Path], binaries: firecracker.Binaries
    ) -> None:
        nodes = self.nodes
        with step("Starting the registry, etcd, Kubernetes and the gateway"):
            self.registry.start(files / "registry")
            # Each emulated node must know the others' ports when it starts.
            for node in nodes:
                self.dir.ports.claim(peer_port_name(node.number))
            for node in nodes:
                node.start(binaries.directory, files)
            self.control_plane.start(programs, *[f"--base-image={_BASE_IMAGE}"] * ("base" in layouts))
            self.control_plane.make_api_key()
            for name, layout in layouts.items():
                self.registry.push(name, layout)
        with step(f"Starting {', '.join(node.name for node in nodes)} and the operator"):
            for node in nodes:
                node.wait_for_agent()
            if self.bucket.exists:
                self.bucket.wait_until_ready()
            self.control_plane.apply(node.manifest() for node in nodes)
            # Nothing restarts it here, so it must not lose its Lease to a busy machine or a laptop's sleep.
            self.control_plane.kubectl("delete", "leases", "--all", f"--namespace={manifests.NAMESPACE}")
            self.control_plane.start_operator("--lease-seconds=600", f"--programs={binaries.directory}")
            version = (
                nodes[0]
                .run(f"{shlex.quote(str(binaries.directory / 'firecracker'))} --version")
                .splitlines()[0]
            )
        say(f"Using {version}: {binaries.origin}.")
        if self.bucket.exists:
            say(f"The bucket is in {self.bucket.directory}. It is useless without {self.bucket.root_key}.")
        if not self._has_resumed(nodes):
            with step("Resuming sandboxes"):
                wait_until("sandboxes to resume", lambda: self._has_resumed(nodes), _RESUME_SECONDS)

    def _has_resumed(self, nodes: list[Node]) -> bool:
        """Whether no sandbox is still resuming, and each object shows what its node reports."""
        listed = json.loads(self.control_plane.kubectl("get", "sandboxes", "--all-namespaces", "-o=json"))[
            "items"
        ]
        phases = {item["metadata"]["uid"]: item["status"].get("phase") for item in listed}
        reports = [node.report() for node in nodes]
        return all(
            report
            and all(
                each.phase is not Phase.RESUMING
                and not each.is_fenced
                and phases.get(each.uid) in (each.phase, None, Phase.TERMINATING)
                for each in report.sandboxes
            )
            for report in reports
        )

    def _is_up(self, with_bucket: bool) -> bool:
        daemons = [*self.control_plane.daemons, self.registry.daemon, *(node.daemon for node in self.nodes)]
        return all(daemon.pid for daemon in daemons + [self.bucket.daemon] * with_bucket)

    def _stop(self, pause: bool, force: bool = False) -> None:
        nodes = self.nodes
        for node in nodes if pause else ():
            node.revive()
        if pause and (running := [node for node in nodes if node.daemon.pid]):
            with step("Pausing running sandboxes"):
                failures = [failure for node in running for failure in _suspend(node)]
            if failures and not force:
                for node in running:
                    with suppress(AgentCallError):
                        node.unsuspend()
                lines = "".join(f"\n  {failure}" for failure in failures)
                raise LocalError(
                    f"the cluster is still up, because some sandboxes could not be paused:{lines}\n"
                    "`emberbox down --force` gives up their memory and keeps their disks."
                )
            if self.bucket.daemon.pid and self.control_plane.operator.pid:
                self._finish_uploads(running)
        self.control_plane.stop()
        for node in nodes:
            node.stop()
        self.registry.daemon.stop()
        self.bucket.stop()

    def _finish_uploads(self, nodes: list[Node]) -> None:
        try:
            with step("Uploading to the bucket"):
                wait_until("the uploads", lambda: not self._uploading(nodes), _UPLOAD_SECONDS)
        except LocalError as error:
            say(f"Some data is only on its node, until the next `emberbox up`: {error}")

    def _uploading(self, nodes: list[Node]) -> bool:
        listed = self.control_plane.kubectl("get", "sandboxes,checkpoints", "--all-namespaces", "-o=json")
        reports = filter(None, (node.report() for node in nodes))
        moments = {each.uid: each.rested_at for report in reports for each in report.sandboxes}
        for item in json.loads(listed)["items"]:
            status, moment = PlacedStatus.model_validate(item["status"]), moments.get(item["metadata"]["uid"])
            durable = status.condition(ConditionType.DURABLE)
            if not durable or durable.reason not in (Reason.CHANGING, Reason.UPLOADING):
                continue
            if moment not in (None, status.durable_at) or "capturedAt" in item["status"]:
                return True
        return False


def _suspend(node: Node) -> list[str]:
    try:
        node.wait_for_agent()
        return node.suspend()
    except (LocalError, AgentCallError) as error:
        return [str(error)] if node.daemon.pid or node.has_vms_without_agent() else []


def _choose_native(before: ClusterConfig | None, binaries: firecracker.Binaries) -> bool:
    """Choose native or emulated nodes. A cluster keeps its kind, as checkpoints restore only on that."""
    why_not = system.why_not_native()
    if not binaries.may_run_natively:
        why_not = why_not or "a third party's Firecracker is never run on this machine itself"
    if before and before.native and why_not:
        raise LocalError(f"this cluster has native nodes, but now {why_not}")
    if before and not before.native:
        why_not = why_not or "this cluster began that way"
    if why_not:
        say(f"Nodes are emulated, because {why_not}. Sandboxes work the same, but far more slowly.")
        system.require_emulator()
        return False
    say("Nodes are native, on this machine's KVM.")
    if os.geteuid() != 0:
        say("sudo is needed to start and stop each node agent as root.")
        run_as_root("true")
    return True
