"""An event loop whose clock jumps to the next timer, so that minutes of waiting take milliseconds."""

import asyncio
import functools
import gc
import selectors

HANG_SECONDS = 3600


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        ready = super().select(0)
        if not ready:
            self.now += timeout
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def now():
    return asyncio.get_running_loop().time()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def in_virtual_time(test):
    """Makes a plain test of an async one. It fails if it hangs, or if asyncio would have logged an error."""

    @functools.wraps(test)
    def run(*fixtures, **named_fixtures):
        unhandled = []
        with asyncio.Runner(loop_factory=_Loop) as runner:
            runner.get_loop().set_exception_handler(lambda loop, context: unhandled.append(context))
            runner.run(asyncio.wait_for(test(*fixtures, **named_fixtures), HANG_SECONDS))
        gc.collect(1)  # An exception that nobody retrieved is reported only when its future is collected.
        assert not unhandled

    return run
