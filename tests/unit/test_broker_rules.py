"""What the broker lets through, where it puts a value, and how it masks one."""

import base64
import json
import posixpath
from contextlib import suppress
from urllib.parse import unquote

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberbox import Credential, EmberboxError
from emberbox_agent.broker import masking, models, rules
from emberbox_agent.broker.channel import Binding, Entry, Route, Terms
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.network.audit import KEPT, Audit
from emberbox_api.credentials import RESERVED_HEADERS, NamespaceRules, matches

HOST, VALUE = "api.example.com", "the-real-value"
KEY = Binding("llm", "Authorization", "PLACE-HOLDER", VALUE)
V1 = Binding("llm", "Authorization", "PLACE-HOLDER", VALUE, allow=[Route(["POST"], "/v1/")])
JSON = [("Content-Type", "application/json")]


def request(target="/", headers=(), method="POST"):
    return h11.Request(method=method, target=target, headers=[("Host", HOST), *headers])


def sent(head, *bindings):
    headers = rules.without(head.headers.raw_items(), set())
    used, _ = rules.authorize(head, headers, Terms(HOST, "", list(bindings)))
    return [(name.decode(), text.decode("latin-1")) for name, text in rules.inject(headers, used)[0][1:]]


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("PLACE-HOLDER", VALUE),
        ("Bearer  PLACE-HOLDER", f"Bearer {VALUE}"),
        (basic("me:PLACE-HOLDER"), basic(f"me:{VALUE}")),
        (basic("PLACE-HOLDER:"), basic(f"{VALUE}:")),
        ("Bearer PLACE-HOLDER_2", "Bearer PLACE-HOLDER_2"),
        ("Basic !", "Basic !"),
        ("Bearer a.PLACE-HOLDER", None),
        ("Bearer PLACE-HOLDER and more", None),
        (basic("me:a.PLACE-HOLDER"), None),
    ],
)
def test_the_forms_of_a_header(text, result):
    head = request(headers=[("authorization", text)])
    if result:
        assert [each[1] for each in sent(head, KEY)] == [result]
    else:
        with pytest.raises(RefusedError, match="needs one Authorization header"):
            sent(head, KEY)


def test_set_to_replaces_what_the_guest_sent():
    secret = Binding("a", "Cookie", value=VALUE, set_to=["id=", "; x"])
    constant = Binding("b", "X-Team", set_to=["red"])
    head = request(headers=[("cookie", "1"), ("COOKIE", "2"), ("Connection", "cookie, host")])
    assert sent(head, secret, constant) == [("Cookie", f"id={VALUE}; x"), ("X-Team", "red")]


@pytest.mark.parametrize("target", ["/v1", "/v1/", "/v1/a%2Fb?c=../d"])
def test_allowed_paths(target):
    assert sent(request(target), V1) == []


@pytest.mark.parametrize(
    ("head", "why"),
    [
        (request("/v10"), r"POST /v10 is not in credentials\[llm\].allow"),
        (request("/v1/", method="GET"), "GET /v1/ is not in"),
        (request("/v1/", method="post"), "post /v1/ is not in"),
        (request("/v1/", [("X-HTTP-Method-Override", "DELETE")]), "x-http-method-override would override"),
        (request("/v1/?_method=DELETE"), "_method would override"),
        *(
            (request(f"/v1/{each}/x"), "segment")
            for each in ("..", "%2e%2E", "%252e.", "..;", "a\\..", "a%2f..")
        ),
        (
            request("/v1/", [("X-Api-Key", "PLACE-HOLDER")]),
            r"X-Api-Key, but credentials\[llm\].header is Auth",
        ),
        (request("/v1/#"), "fragment"),
        (request("/v1/", method="trace"), "never"),
    ],
)
def test_refused_requests(head, why):
    with pytest.raises(RefusedError, match=why):
        sent(head, V1)


def test_one_credential_s_rules_do_not_open_another():
    anything = Binding("other", "X-Key", "OTHER", "another-value")
    assert sent(request("/x", [("X-Key", "OTHER")]), V1, anything) == [("X-Key", "another-value")]
    with pytest.raises(RefusedError):
        sent(request("/x", [("X-Key", "OTHER"), ("Authorization", "PLACE-HOLDER")]), V1, anything)


PIECES = st.lists(
    st.sampled_from(["/", ".", "%2e", "%2f", "%25", "2e", "v1", "\\", ";", "a", "?"]), max_size=12
)


@given(PIECES)
def test_no_allowed_path_resolves_outside_its_prefix(pieces):
    with suppress(RefusedError):
        sent(head := request("/v1/" + "".join(pieces)), V1)
        path = rules.path_of(head)
        for seen in (path, unquote(path), unquote(unquote(path)).replace("\\", "/")):
            assert f"{posixpath.normpath(seen)}/".startswith("/v1/")


WORDS = st.lists(
    st.sampled_from(["PLACE-HOLDER", "Basic", " ", ":", "=", "x", basic("PLACE-HOLDER:")]), min_size=1
)


@given(st.lists(st.tuples(st.sampled_from(["Authorization", "authorization", "X", "Connection"]), WORDS)))
def test_a_value_goes_only_into_its_header_and_only_once(fields):
    with suppress(RefusedError):
        headers = sent(request(headers=[(name, "".join(words).strip()) for name, words in fields]), KEY)
        assert [name for name, text in headers if VALUE in text] in ([], ["Authorization"])


@pytest.mark.parametrize(
    ("target", "body", "named"),
    [
        ("/", '{"model": "a", "messages": [{"model": "not this"}]}', ["a"]),
        ("/", '{"model": "a", "model": "b", "MODEL": "c", "m\\u006fdel": "d"}', ["a", "b", "c", "d"]),
        ("/", '{"model": "a", "models": ["b"]}', ["a", "b"]),
        ("/", '{"requests": [{"params": {"model": "a"}}, {"params": {"model": "b"}}]}', ["a", "b"]),
        ("/v1/models/b:generate?model=c", '{"model": "a"}', ["a", "c", "b"]),
        ("/openai/deployments//%62/chat", "", ["b"]),
        ("/v1/models", "", []),
    ],
)
def test_every_model_that_a_server_could_read_counts(target, body, named):
    assert models.named(request(target, JSON), body.encode()) == named


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (JSON, b'{"model": ["a"]}'),
        (JSON, b'[{"model": "a"}]'),
        (JSON, b'{"model": "a"} {"model": "b"}'),
        (JSON, '{"model": "a"}'.encode("utf-16")),
        (JSON, b"[" * 100_000),
        ([*JSON, ("Content-Encoding", "gzip")], b'{"model": "a"}'),
        ([("Content-Type", "application/x-www-form-urlencoded")], b'{"model": "a", "x": "&model=b&"}'),
        ([("Content-Type", "application/json; charset=utf-7")], b'{"model": "a"}'),
    ],
    ids=range(8),
)
def test_a_body_that_could_be_read_otherwise_is_not_checked(headers, body):
    with pytest.raises(ValueError, match="its "):
        models.named(request("/", headers), body)


KEYS = st.sampled_from(["model", "Model", "models", "requests", "params", "x"])
DOCUMENTS = st.recursive(
    st.none() | st.text("ab", max_size=2), lambda of: st.lists(of) | st.dictionaries(KEYS, of)
)


@given(st.dictionaries(KEYS, DOCUMENTS))
def test_the_model_that_an_ordinary_decoder_finds_is_always_named(document):
    with suppress(ValueError):
        named = models.named(request("/", JSON), json.dumps(document).encode())
        assert "model" not in document or document["model"] in named


TEXT = st.text("ab", max_size=8).map(str.encode)


@given(st.lists(st.text("ab", min_size=1, max_size=5).map(str.encode), max_size=3), st.lists(TEXT))
def test_masking_does_not_depend_on_how_a_stream_is_cut(values, pieces):
    masker, whole = masking.Masker(values), b"".join(pieces)
    output = b"".join(map(masker.feed, pieces)) + masker.feed(b"", is_last=True)
    hidden = {
        at + n for v in values for at in range(len(whole)) if whole.startswith(v, at) for n in range(len(v))
    }
    assert output == bytes(ord("*") if at in hidden else each for at, each in enumerate(whole))


@pytest.mark.parametrize(
    "spelling", [b'a/"b"+c.d', rb"a\/\"b\"+c.d", rb"a/\u0022b\u0022\u002Bc.d", b"a%2F%22b%22%2bc.d"]
)
def test_a_value_is_masked_however_its_signs_are_escaped(spelling):
    masker = masking.Masker([b'a/"b"+c.d'])
    pieces = [masker.feed(bytes([each])) for each in b"x %s a/b\n" % spelling]
    assert b"".join(pieces) == b"x %s a/b\n" % (b"*" * len(spelling))


@given(st.text("ab \n", max_size=80).map(str.encode))
def test_what_is_held_back_tells_nothing_of_the_value(text):
    passed = [masking.Masker([each]).feed(text) for each in (b"abababab", b"bbbbaaaa", b"xxxxxxxx")]
    assert len(set(map(len, passed))) == 1
    assert len(masking.Masker([b"abababab"]).feed(text + b"\n")) == len(text) + 1


def test_a_body_of_many_small_items_is_not_parsed():
    many = b"{}," * models.ITEM_LIMIT
    assert models.named(request("/", JSON), b'{"model": "a", "x": "\\\\\\"%s"}' % many) == ["a"]
    with pytest.raises(ValueError, match="more than 500,000 items"):
        models.named(request("/", JSON), b'{"model": "a\\\\", "x": [%s 1]}' % many)


def test_no_credential_may_set_a_header_that_the_broker_checks():
    assert set(map(str.encode, RESERVED_HEADERS)) >= rules.OVERRIDES | rules.ROUTING


@pytest.mark.parametrize(
    ("host", "is_covered"),
    [("a.example.com", True), ("example.com", False), ("b.a.example.com", False), ("aexample.com", False)],
)
def test_a_star_is_one_label(host, is_covered):
    assert matches(["*.example.com"], host) == is_covered


def test_a_namespace_s_rules():
    def of(**annotations):
        return NamespaceRules.of(
            {f"emberbox.dev/credential-{name}": text for name, text in annotations.items()}
        )

    limited = of(hosts="a.io,\n *.b.io", models="a.io/small-*, a.io/org/large")
    assert [bool(limited.why_not(each)) for each in ("a.io", "x.b.io", "b.io")] == [False, False, True]
    assert [limited.models_at(each) for each in ("a.io", "x.b.io")] == [["small-*", "org/large"], None]
    assert [bool(each.why_not("a.io")) for each in (of(), of(hosts=""), of(models="small"))] == [
        False,
        True,
        True,
    ]


def test_an_audit_trail_is_bounded_and_cannot_be_forged():
    audit = Audit("default/dev", logs_requests=False)
    for number in range(KEPT + 5):
        audit.record(HOST, Entry("GET", f"/{number}", 200, model="a\n\x1b[2J refused: no"))
    first, *_, last = (line.partition(" ")[2] for line in audit.lines())
    assert first == "5 earlier requests are no longer listed"
    assert last == rf"https {HOST} GET /1004 200 model=a\n\x1b[2J\x20refused:\x20no"
    assert (len(audit.counts), audit.counts["other", "other", "other", "200", "other"]) == (101, KEPT - 95)


def test_a_credential_from_a_flag():
    flag = "env=MY_KEY,secret=s,key=k,host=a.io,host=b.io,allow=GET POST /v1/,allow=/free,model=small-*"
    assert Credential.from_flag(flag).to_json() == {
        "name": "my-key",
        "secretKeyRef": {"name": "s", "key": "k"},
        "env": "MY_KEY",
        "hosts": ["a.io", "b.io"],
        "header": "Authorization",
        "allow": [{"methods": ["GET", "POST"], "pathPrefix": "/v1/"}, {"pathPrefix": "/free"}],
        "models": ["small-*"],
    }
    for wrong in (f"{flag},models=x", f"{flag},key=again", f"{flag},c.io", "env=A,secret=s,key=k"):
        with pytest.raises(EmberboxError, match="env=VARIABLE,secret=NAME"):
            Credential.from_flag(wrong)
