"""The scenarios on real Firecracker. `make test` runs them all on the double, and two of them here."""

import pytest

from tests import scenarios


def test_a_guest_that_crashes_boots_again_from_its_disk(cluster, tenant, source):
    scenarios.States().test_a_guest_that_crashes_fails_and_keeps_its_disk(cluster, tenant, source, "ColdBoot")


def test_a_deletion_during_a_pause_leaves_nothing(tenant, source, is_clean):
    scenarios.Deletion().test_in_any_phase(tenant, source, "Running", "Paused", is_clean)


@pytest.mark.long
class TestStates(scenarios.States):
    pass


@pytest.mark.long
class TestCopies(scenarios.Copies):
    pass


@pytest.mark.long
class TestDeletion(scenarios.Deletion):
    pass


@pytest.mark.long
class TestPulls(scenarios.Pulls):
    pass
