"""`make soak`: the model of `tests/model.py` on real Firecracker. The node is emulated, so that its power can
be cut. SOAK_SEED and SOAK_OPERATIONS change the run."""

import os
import random
from collections import Counter

from tests.model import FAULTS, OPERATIONS, Model
from tests.support.supervised import real_agent

SEED = int(os.environ.get("SOAK_SEED", "1"))
COUNT = int(os.environ.get("SOAK_OPERATIONS", "300"))


def test_soak(workspace):
    dice, done = random.Random(SEED), Counter()
    with real_agent(workspace / "soak", emulate=True) as agent:
        model = Model(agent)
        while done.total() < COUNT:
            (operation,) = dice.choices(OPERATIONS, weights=(1, 6, 6, 8, 1, 3, 2, 2, 3))
            (fault,) = dice.choices(FAULTS, weights=(60, 15, 10, 10, 5))
            move = operation, dice.randrange(6), fault, dice.randint(1, 45)
            if model.apply(*move):
                done[operation] += 1
                print(done.total(), *move, flush=True)
        model.finish()
    print(f"seed {SEED}: {dict(done)}; faults injected: {dict(model.injected)}")
    assert model.injected["power"] > 0
