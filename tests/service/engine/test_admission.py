import asyncio

import pytest

from service.engine.admission import Backlog, Memory, Work
from service.engine.errors import Overloaded


def test_frames_are_shed_only_when_their_deadline_cannot_be_met():
    backlog = Backlog()
    with backlog.admit(Work(0, 0.1, range(1000)), seconds=0.01):  # An idle worker always tries.
        with backlog.admit(Work(0, 0.1, range(1)), seconds=1):  # It takes turns with the large one.
            pass
        with (
            pytest.raises(Overloaded, match="deadline"),
            backlog.admit(Work(0, 0.1, range(1)), 0.3),
        ):
            pass
    with backlog.admit(Work(0, 0.1, range(1)), 0.3), backlog.admit(Work(0, 0.1, range(1)), 0.3):
        pass


def test_decoded_frames_stay_within_the_memory_budget():
    async def run():
        memory, held, peaks = Memory(100), [], []

        async def borrow(size):
            async with memory.lend(size):
                held.append(size)
                peaks.append(list(held))
                await asyncio.sleep(0.001)
                held.remove(size)

        await asyncio.gather(*map(borrow, [60, 60, 60, 250, 10]))
        return peaks

    peaks = asyncio.run(run())
    assert len(peaks) == 5 and peaks[1] == [60, 10]
    assert all(sum(held) <= 100 or held == [250] for held in peaks)
