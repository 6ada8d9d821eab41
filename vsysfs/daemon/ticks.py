"""The clock of the worker's regular chores."""

import trio


async def next_tick(seconds: int) -> None:
    """Sleep until the clock's next multiple of `seconds`.

    All chores that sleep this way wake together. In an idle worker, waking costs more than the chores do.
    """
    await trio.sleep_until((trio.current_time() // seconds + 1) * seconds)
