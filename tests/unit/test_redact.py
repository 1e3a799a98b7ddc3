import pytest

from emberbox_agent.workload.redact import Redactor

OUTPUT = b"early\n" * 50 + b"\x1b[31mtoken=hunter2 \xff\n\nkey one\r\nkey two\n" + b"x" * 5000


@pytest.mark.parametrize("piece", [1, 7, len(OUTPUT)])
def test_it_is_short_printable_and_without_secrets_however_it_arrives(piece):
    redactor = Redactor([b"hunter2", b"key one\nkey two\n", b"", b"dd"])
    logged = [
        line
        for at in range(0, len(OUTPUT), piece)
        for line in redactor.lines(at, OUTPUT[at : at + piece], at + piece >= len(OUTPUT))
    ]
    *_, token, one, two, long = lines = redactor.last_lines.split("\n")
    assert logged[50:53] == [token, one, two] == [" [31mtoken=[hidden] \ufffd", "[hidden]", "[hidden]"]
    assert (len(lines), len(long), len(logged), len(logged[-1])) == (10, 160, 54, 2000)


def test_the_end_of_a_secret_after_a_gap_is_left_out():
    assert Redactor([b"hunter2"]).lines(100, b"ter2\nnext\n", True) == ["next"]
