"""Readers of what blocks take turns, within a view's limits, and a backlog of them drains cheaply."""

import errno
import threading
import time

import pytest
import trio
import trio.testing

from vsysfs.fs import offload


class Driver:
    """Its reads block until `answer` is set. The readers' results and errors gather in `ended`."""

    def __init__(self, nursery):
        self.offloader, self.answer = offload.Offloader(), threading.Event()
        self.began, self.ended = [], {}
        self._nursery, self._readers = nursery, 0

    async def _read(self, number, key):
        def work():
            self.began.append(number)
            self.answer.wait(60)
            return "value"

        try:
            self.ended[number] = await self.offloader.run(key, work)
        except OSError as error:
            self.ended[number] = error.errno

    async def add_readers(self, keys):
        for key in keys:
            self._nursery.start_soon(self._read, self._readers, key)
            self._readers += 1
            await trio.testing.wait_all_tasks_blocked()

    async def drain(self):
        self.answer.set()
        deadline = time.monotonic() + 30
        while len(self.ended) < self._readers:
            assert time.monotonic() < deadline, "a reader never got its turn"
            await trio.testing.wait_all_tasks_blocked(0.01)


@pytest.fixture
def driver(nursery):
    driver = Driver(nursery)
    yield driver
    driver.answer.set()


class ReadersSteps(trio.abc.Instrument):
    count = 0

    def before_task_step(self, task):
        self.count += task.name.endswith("._read")


@pytest.mark.parametrize("keys", [["one"] * 200, [str(n) for n in range(200)]], ids=["one file", "many"])
async def test_a_read_that_ends_wakes_only_the_next_reader(driver, monkeypatch, keys):
    """To wake them all keeps the worker so busy that its keeper takes it for hung."""
    await driver.add_readers(keys)
    real = trio.lowlevel.start_thread_soon

    def slowly(work, deliver):  # the event loop has stopped waiting when this thread starts
        trio.lowlevel.current_trio_token().run_sync_soon(real, work, deliver)

    monkeypatch.setattr(trio.lowlevel, "start_thread_soon", slowly)
    trio.lowlevel.add_instrument(steps := ReadersSteps())
    await driver.drain()
    assert list(driver.ended.values()) == ["value"] * len(keys)
    assert len(keys) <= steps.count <= 3 * len(keys)


async def test_the_readers_of_one_file_take_turns_in_order_and_hold_up_no_other_file(driver):
    await driver.add_readers(["stuck"] * 40)
    assert await driver.offloader.run("other", lambda: "value") == "value"
    assert driver.began in ([], [0])
    await driver.drain()
    assert driver.began == list(range(40))


async def test_a_view_has_only_so_many_threads_and_waiting_readers(driver, monkeypatch):
    monkeypatch.setattr(offload, "_MAX_WAITING", 3)
    await driver.add_readers(map(str, range(20)))
    assert set(driver.began) <= set(range(16))
    assert driver.ended == {19: errno.EAGAIN}
    await driver.drain()
    assert sorted(driver.began) == list(range(19))

    driver.answer.clear()
    await driver.add_readers(map(str, range(20)))
    assert driver.ended.keys() - range(20) == {39}
    await driver.drain()
    assert not driver.offloader._turns


async def test_a_reader_that_is_cancelled_as_it_waits_for_a_thread_passes_its_turn_on(driver):
    await driver.add_readers(map(str, range(16)))
    with trio.move_on_after(0.01) as waiting:
        await driver.offloader.run("next", str)
    assert waiting.cancelled_caught
    await driver.add_readers(["next"])
    await driver.drain()
    assert driver.ended[16] == "value"


async def test_readers_give_up_at_the_deadline_and_leave_their_turns_to_later_ones(driver, mock_clock):
    keys = [*map(str, range(20)), "0", "19"]
    await driver.add_readers(keys)
    mock_clock.jump(61)
    await trio.testing.wait_all_tasks_blocked()
    assert list(driver.ended.values()) == [errno.ETIMEDOUT] * len(keys)
    await driver.add_readers(keys)
    await driver.drain()
    assert list(driver.ended.values())[len(keys) :] == ["value"] * len(keys)


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
async def test_with_no_thread_to_be_had_each_read_is_done_in_place(monkeypatch, error):
    def refuse(work, deliver):
        raise error

    monkeypatch.setattr(trio.lowlevel, "start_thread_soon", refuse)
    offloader = offload.Offloader()
    assert {await offloader.run("key", threading.get_ident) for _ in range(20)} == {threading.get_ident()}
