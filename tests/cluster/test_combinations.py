"""Features in random combinations: each object settles or says why not, and settles once that is mended.

COMBINATION_SEED runs one seed in the place of the usual ones. A failure shows the requests that were made.
"""

import os

import pytest

from tests.combinations import LOGIN, PASSES, VALUES, Scene, Story, holder_of, is_ready, name_of, source_of
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ROUNDS, STEPS = 4, 7
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 41))]
if "COMBINATION_SEED" in os.environ:
    SEEDS = [int(os.environ["COMBINATION_SEED"])]


def settled(story):
    def look():
        scene = Scene(story)
        if untruths := scene.untruths():
            raise AssertionError("\n".join(untruths))
        return scene

    scene = eventually(look, story.tenant.timeout)
    print(
        "Settled:",
        *(f"{name}={condition(body, 'Ready')['reason']}" for (_, name), body in scene.objects.items()),
    )
    return scene


def lift_holds(story):
    for node in story.nodes:
        story.set_maintenance(node, None)
    story.set_cap(None)


def mend_surroundings(story):
    """With no edit of a spec, which might itself get a stuck sandbox going."""
    lift_holds(story)
    for name in sorted({*VALUES, LOGIN} - story.holders):
        story.add_holder(name)
    story.wake("--all")


def mend_specs(story, scene):
    mended = {
        "state": "Running",
        "ttl": None,
        "hooks": {"beforeCapture": PASSES, "afterRestore": PASSES},
        "readinessProbe": {"exec": {"command": PASSES}},
    }
    for body in scene.of_kind("sandboxset"):
        story.patch("sandboxset", name_of(body), template={"spec": mended})
    for body in scene.of_kind("sandbox"):
        if "ownerReferences" not in body["metadata"]:
            story.patch("sandbox", name_of(body), **mended)


def mend_sources(story, scene):
    waiting = [body for body in scene.objects.values() if not is_ready(body)]
    for kind, name in sorted(set(filter(None, map(source_of, waiting))) - scene.objects.keys()):
        if kind == "sandbox":
            story.create(manifest("Sandbox", name, source=BUSYBOX, resources=SMALL))
        else:
            story.create(manifest("Checkpoint", name, source={"template": BUSYBOX | {"resources": SMALL}}))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_object_settles_or_says_why_not(cluster, tenant, seed):
    story = Story(seed, tenant, [node.name for node in cluster.nodes])
    try:
        story.begin()
        for _ in range(ROUNDS):
            story.go_on(STEPS)
            settled(story)
        mend_surroundings(story)
        mend_specs(story, settled(story))
        scene = settled(story)
        mend_sources(story, scene)
        scene = settled(story)
    finally:
        lift_holds(story)

    assert [key for key, body in scene.objects.items() if not is_ready(body)] == []
    sandboxes = scene.of_kind("sandbox")
    assert sum(len(node.vmm_pids()) for node in cluster.nodes) == len(sandboxes)
    for body in sandboxes:
        guest = tenant.guest(name_of(body))
        assert guest.hostname() == name_of(body)
        for entry in body["spec"].get("env", ()):
            assert guest.sh(f"printenv {entry['name']}") == holder_of(entry)
        for entry in body["spec"].get("files", ()):
            assert guest.cat(entry["path"]) == holder_of(entry)
