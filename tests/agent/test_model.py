"""Random operations and crashes, checked against `tests/model.py`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model import FAULTS, OPERATIONS, Model

moves = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 5), st.sampled_from(FAULTS), st.integers(1, 45))


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [4, pytest.param(24, marks=pytest.mark.long)])
def test_any_mix_of_operations_and_crashes_matches_the_model(agent, sequences):
    @settings(max_examples=sequences)
    @given(st.lists(moves, min_size=12, max_size=24))
    def play(moves):
        agent.delete(*agent.desired)
        model = Model(agent)
        for move in [("create", 0, None, 0), ("change", 0, None, 0), *moves]:
            model.apply(*move)
        model.finish()

    play()
