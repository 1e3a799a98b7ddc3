import pytest
from pydantic import ValidationError

from emberbox_api.schema import describe
from emberbox_gateway.e2b.requests import FromTemplate


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({"x": 1}, "x: Extra inputs", "not permitted"),
        ({f"x{number}": 1 for number in range(20_000)}, "x0: Extra inputs", " more"),
        ({"x" * 500_000: 1}, "xxx", "not permitted"),
        ({"envVars": {f"{number}" * 900: 1 for number in range(100)}}, "envVars.000", " more"),
    ],
    ids=["one", "many", "long", "many and long"],
)
def test_a_description_is_short_and_names_the_first_fault(fields, start, end):
    with pytest.raises(ValidationError) as failure:
        FromTemplate.model_validate({"templateID": "base"} | fields)
    line = describe(failure.value)
    assert len(line) <= 2048
    assert (line.startswith(start), line.endswith(end)) == (True, True)
