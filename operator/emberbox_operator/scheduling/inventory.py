"""What one node has, by its agent's reports, and the room that is reserved on it."""

import math
from collections.abc import Callable

from emberbox_node.images import ImageReport
from emberbox_node.wire import Feature, Observed, ObservedCheckpoint, ObservedSandbox, Problem, Report, Size

_IMAGE_GRACE = 3600
"""How long an agent keeps an unused image, by default."""
_IMAGE_LIMIT = 1000
_NOTHING = Size(cpu=0, memory_mib=0, disk_mib=0)


class Inventory:
    def __init__(self, on_room: Callable[[], None]) -> None:
        self.sandboxes: dict[str, ObservedSandbox] = {}
        self.checkpoints: dict[str, ObservedCheckpoint] = {}
        self.unreadable: dict[str, Problem] = {}
        self.images = ImageReport()
        self.answered: set[str] = set()
        """The ids of its questions that have an answer, or are about to."""
        self.features: set[str] = set()
        self.classes: list[str] = []
        self.capacity = self.used = _NOTHING
        self._reserved: set[str] = set()
        """The UIDs that have been placed here and not yet reported."""
        self._loads: dict[str, Size] = {}
        self._images: dict[str, float] = {}
        """Until when the node is thought to have each image, by `time.monotonic()` as every `now` here is."""
        self._on_room = on_room

    @property
    def count(self) -> int:
        return len(self.sandboxes) + len(self.checkpoints) + len(self._reserved)

    @property
    def is_occupied(self) -> bool:
        """Whether anything would be lost with the node."""
        return bool(self.count or self.unreadable or self.images.loans)

    def get(self, uid: str) -> Observed | None:
        return self.sandboxes.get(uid) or self.checkpoints.get(uid)

    @property
    def can_travel(self) -> bool:
        return Feature.TRAVEL in self.features

    def restores(self, node_class: str | None) -> bool:
        """Whether memory of this class works here. What has no memory has no class."""
        return not node_class or node_class in self.classes

    def has_image(self, image: str, now: float) -> bool:
        return self._images.get(image, 0) > now

    def reserve(self, uid: str, load: Size) -> None:
        """Count a sandbox as being here until the agent reports it."""
        self._reserved.add(uid)
        self._set_load(uid, load)

    def unreserve(self, uid: str) -> None:
        if uid in self._reserved:
            self._reserved.remove(uid)
            self._set_load(uid, None)

    def apply(self, report: Report, is_complete: bool, now: float) -> list[str]:
        """Take in a report, and return the UIDs that it changed. A complete one lists all that is there."""
        reported = [each.uid for each in (*report.sandboxes, *report.checkpoints)]
        removed = set(report.removed)
        if is_complete:
            self.features, self.classes = set(report.features), report.classes
            removed |= {*self.sandboxes, *self.checkpoints}.difference(reported)
        for sandbox in report.sandboxes:
            self.sandboxes[sandbox.uid] = _sharing(sandbox, next(reversed(self.sandboxes.values()), sandbox))
        self.checkpoints |= {each.uid: each for each in report.checkpoints}
        if report.capacity.disk_mib > self.capacity.disk_mib:
            self._on_room()
        if report.images or is_complete:
            self.images = report.images or ImageReport()
            self.answered = {
                each.id for each in self.images.questions if each.is_answered or each.id in self.answered
            }
        self.unreadable, self.capacity = report.unreadable, report.capacity
        for uid in removed:
            self.checkpoints.pop(uid, None)
            self._note_image(self.sandboxes.pop(uid, None), now + _IMAGE_GRACE)
            self._set_load(uid, None)
        for sandbox in report.sandboxes:
            self._note_image(sandbox, math.inf)
            self._set_load(sandbox.uid, self.sandboxes[sandbox.uid].load)
        self._reserved.difference_update(reported, removed)
        return [*reported, *removed]

    def _note_image(self, sandbox: ObservedSandbox | None, until: float) -> None:
        if sandbox and sandbox.has_content and (image := sandbox.source.image):
            self._images.pop(image, None)
            self._images[image] = until
            if len(self._images) > _IMAGE_LIMIT:
                del self._images[next(iter(self._images))]

    def _set_load(self, uid: str, load: Size | None) -> None:
        before, after = self._loads.pop(uid, _NOTHING), load or _NOTHING
        if load:
            self._loads[uid] = load
        changes = {name: getattr(after, name) - getattr(before, name) for name in Size.model_fields}
        self.used = Size(**{name: getattr(self.used, name) + change for name, change in changes.items()})
        if min(changes.values()) < 0:
            self._on_room()


def _sharing(sandbox: ObservedSandbox, other: ObservedSandbox) -> ObservedSandbox:
    """With the other's parts in the place of its own equal ones, which is half of its memory in a fleet."""
    ours, theirs = vars(sandbox), vars(other)
    return sandbox.model_copy(
        update={name: theirs[name] for name in sandbox.model_fields_set if ours[name] == theirs[name]}
    )
