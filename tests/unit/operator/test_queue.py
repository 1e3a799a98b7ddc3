import asyncio

from emberbox_operator.runtime.errors import RetryError
from emberbox_operator.runtime.queue import WorkQueue


def work_through(queue, work, until):
    async def run():
        working = asyncio.create_task(queue.run(work, workers=4))
        await asyncio.wait_for(until.wait(), 10)
        working.cancel()

    asyncio.run(run())


def test_a_key_is_worked_on_once_at_a_time_and_again_if_it_was_added_meanwhile():
    queue, log, done = WorkQueue(), [], asyncio.Event()

    async def work(key):
        log.append("begin")
        if len(log) == 1:
            queue.add(key)
            queue.add(key)
        await asyncio.sleep(0.01)
        log.append("end")
        if len(log) == 4:
            asyncio.get_running_loop().call_later(0.05, done.set)

    queue.add("a")
    queue.add("a")
    work_through(queue, work, done)
    assert log == ["begin", "end", "begin", "end"]


def test_a_failing_key_backs_off_and_does_not_stop_the_others():
    queue, times, done = WorkQueue(first_delay=0.02), {"bad": [], "good": []}, asyncio.Event()

    async def work(key):
        times[key].append(asyncio.get_running_loop().time())
        if len(times["bad"]) == 4:
            done.set()
        elif key == "bad":
            raise RetryError

    queue.add("bad")
    queue.add("good")
    work_through(queue, work, done)
    assert len(times["good"]) == 1
    assert times["bad"][3] - times["bad"][2] >= 0.079


def test_new_work_overtakes_the_backlog_and_does_not_starve_it():
    queue, log, done = WorkQueue(), [], asyncio.Event()

    async def work(key):
        log.append(key)
        await asyncio.sleep(0)
        if isinstance(key, str) and 39 not in log:
            queue.add(key)
        if key == 39:
            done.set()

    for number in range(40):
        queue.add_to_backlog(number)
    for key in (30, *"abcdefghijkl"):
        queue.add(key)
    work_through(queue, work, done)
    assert [each for each in log if isinstance(each, int)] == [30, *range(30), *range(31, 40)]
    assert log.index("l") < log.index(0)
