from emberbox_agent.workload.redact import last_lines


def test_it_is_short_printable_and_without_secrets():
    output = b"early\n" * 50 + b"\x1b[31mtoken=hunter2 \xff\n\nkey one\r\nkey two\n" + b"x" * 5000
    *_, token, one, two, long = lines = last_lines(
        output, [b"hunter2", b"key one\nkey two\n", b"", b"dd"]
    ).split("\n")
    assert (token, one, two) == (" [31mtoken=[hidden] \ufffd", "[hidden]", "[hidden]")
    assert (len(lines), len(long)) == (10, 160)
