"""Where a pull may go, and which login goes with it. Nothing is sent anywhere."""

import json
from datetime import UTC, datetime

import pytest

from emberbox_agent.images import addresses, logins, rate_limits
from emberbox_agent.images.errors import PullError
from emberbox_agent.images.reference import Reference
from emberbox_agent.images.registries_conf import RegistriesConf


@pytest.mark.parametrize(
    ("address", "why"),
    [
        ("169.254.7.7", "a link-local address"),
        ("fe80::1", "a link-local address"),
        ("::ffff:169.254.7.7", "a link-local address"),
        ("64:ff9b::a9fe:707", "a link-local address"),
        ("127.8.0.1", "a loopback address"),
        ("0.0.0.0", "a loopback address"),
        ("::1", "a loopback address"),
        ("198.51.100.77", "not a public address"),
        ("fd12:3456::1", "not a public address"),
        ("193.0.6.139", None),
    ],
)
def test_only_a_public_address_needs_no_listing(address, why):
    assert addresses.why_refused(address) == why


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("python", "docker.io/library/python:latest"),
        ("index.docker.io/python:3", "docker.io/library/python:3"),
        ("team/app", "docker.io/team/app:latest"),
        ("localhost:5000/app:v1", "localhost:5000/app:v1"),
        (f"Example.com/app:v1@sha256:{'0' * 64}", f"example.com/app@sha256:{'0' * 64}"),
    ],
)
def test_a_reference_has_one_spelling(text, meaning):
    assert str(Reference.parse(text)) == meaning


@pytest.mark.parametrize(
    ("key", "repository", "matches"),
    [
        ("https://index.docker.io/v1/", "docker.io/library/python", True),
        ("*.example.com", "eu.example.com/app", True),
        ("example.com/team", "example.com/team/app", True),
        ("example.com/team", "example.com/teammate/app", False),
        ("example.com", "example.com:5000/app", False),
        ("*.example.com", "eu.example.com.example.org/app", False),
    ],
)
def test_a_login_goes_only_to_its_own_registry(key, repository, matches):
    config = json.dumps(
        {"auths": {key: {"username": "a", "password": "b"}}, "credsStore": "ignored"}
    ).encode()
    assert [each.pair for each in logins.matching([config], repository, [repository])] == [b"a:b"] * matches


def test_a_malformed_secret_is_named_and_not_quoted():
    with pytest.raises(PullError, match="image pull Secret 1 is not JSON") as failure:
        logins.matching([b"hunter2"], "example.com/app", ["example.com/app"])
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        ("Tue, 01 Jan 2030 00:10:00 GMT", 600),
        ("Tue Jan  1 00:10:00 2030", 600),
        ("Mon, 01 Jan 2001 00:00:00 GMT", 1),
        ("0", 1),
        ("9" * 400, 6 * 3600),
        ("", 60),
        ("-5", 60),
        ("soon", 60),
    ],
)
def test_retry_after_is_read_in_both_forms_and_within_limits(header, seconds):
    assert rate_limits.wait_seconds(header, datetime(2030, 1, 1, tzinfo=UTC)) == seconds


MIRRORED = """[[registry]]
location = "example.com"
mirror = [{location = "tags.example", pull-from-mirror = "tag-only"}, {location = "all.example/cache"},
    {location = "digests.example", pull-from-mirror = "digest-only"}]
"""
BY_DIGEST = f"@sha256:{'0' * 64}"


@pytest.mark.parametrize(
    ("conf", "version", "asked"),
    [
        ("", ":v1", ["example.com"]),
        (MIRRORED, ":v1", ["tags.example", "all.example/cache", "example.com"]),
        (MIRRORED, BY_DIGEST, ["all.example/cache", "digests.example", "example.com"]),
        (MIRRORED + "mirror-by-digest-only = true", ":v1", ["example.com"]),
        (MIRRORED + "blocked = true", ":v1", []),
        (MIRRORED + '[[registry]]\nlocation = "all.example"\nblocked = true', ":v1", []),
        (MIRRORED + '[[registry]]\nlocation = "example.com/app:v1"\nblocked = true', ":v1", []),
        ('[registries.block]\nregistries = ["example.com"]', ":v1", []),
    ],
)
def test_a_head_goes_only_where_skopeo_would(tmp_path, conf, version, asked):
    (path := tmp_path / "registries.conf").write_text(conf)
    sources = RegistriesConf(path).sources(Reference.parse(f"example.com/app{version}"))
    assert [each.repository for each in sources] == [f"{each}/app" for each in asked]
