"""The clock of the worker's regular chores."""

import trio


async def next_tick(seconds: int) -> None:
    """Sleep until the clock's next multiple of `seconds`.

    Chores that wait so share a wake-up, which costs an idle worker more than they do.
    """
    await trio.sleep_until((trio.current_time() // seconds + 1) * seconds)
