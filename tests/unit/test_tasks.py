import subprocess
import sys

import pytest

PROGRAM = """
import asyncio
from emberbox_api.tasks import supervised

async def work():
    {}

async def main():
    with supervised("the work", work()):
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.05)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("work", "code"),
    [("1 / 0", 1), ("return", 1), ("raise asyncio.CancelledError", 1), ("await asyncio.Future()", 0)],
)
def test_only_the_end_of_its_block_may_end_a_supervised_task(work, code):
    result = subprocess.run([sys.executable, "-c", PROGRAM.format(work)], capture_output=True, text=True)
    assert (result.returncode, "the work has ended" in result.stderr) == (code, bool(code))
