"""Starts the target and the drafter, connects them to each other, and replaces either when it is lost.

The two losses differ. Without the drafter, streams only slow down, so it is restarted for ever. Without the target
nothing moves, so after a few attempts the supervisor gives up, and Serve replaces the whole replica.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from foredraft.actors.reports import DrafterInfo, ModelChoice, TargetInfo
from foredraft.cluster.config import NO_DRAFTER, Config
from foredraft.cluster.engine.child import Child, LostError, UnplacedError
from foredraft.cluster.engine.launcher import Launcher
from foredraft.cluster.placement.hardware import choose_device, divide_cores, shares_device, usable_cores
from foredraft.decoding.batch import CacheSize
from foredraft.decoding.errors import StartupError
from foredraft.decoding.output import Delta

if TYPE_CHECKING:  # They import torch, which the replica does without.
    from foredraft.actors.drafter import Drafter
    from foredraft.actors.target import Target

logger = logging.getLogger(__name__)

TARGET_RESTART_DELAYS = (0, 1, 3)  # Seconds before each attempt.
SPAWN_SECONDS = 90  # For a process to start and import torch.
LONGEST_BACKOFF_SECONDS = 60  # Before a drafter's restart. One that has run for longer is restarted at once.
# Each step of a restart may take this many seconds, and so many times as long as the whole first start.
RESTART_STEP_SECONDS, RESTART_STEP_FACTOR = 120, 5


class Listener(Protocol):
    """What the supervisor tells the engine."""

    def on_deltas(self, deltas: Iterable[Delta]) -> None:
        """The current target has answered a poll."""

    def on_target_lost(self) -> None:
        """The target is gone, with every request that it had. None of its deltas will follow."""

    def on_target_back(self) -> None:
        """A new target is up, with the old one's fingerprint and cache size, and no requests."""

    def on_giving_up(self, reason: str) -> None:
        """There will be no target again."""


class Supervisor:
    info: TargetInfo  # From the first target. Every later one is held to it.

    def __init__(self, config: Config, launcher: Launcher, listener: Listener) -> None:
        self.target: Child[Target] = Child("target", launcher.launch_target, launcher.kill, config.stall_seconds)
        self.drafter: Child[Drafter] = Child("drafter", launcher.launch_drafter, launcher.kill, config.stall_seconds)
        self.has_drafter = config.drafter != NO_DRAFTER
        self._config = config
        self._launcher = launcher
        self._listener = listener
        self._threads = divide_cores(config, usable_cores())
        self._shares_device = False  # Whether the drafter's work takes time from the target's.
        self._drafter_info: DrafterInfo | None = None
        self._drafter_page_bytes = 0
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Return once both models work and are watched. If it fails, no actor and no hardware is left."""
        await self._launcher.reserve()
        began = _now()
        try:
            # Loading is slow, so the two do it side by side.
            if self.has_drafter:
                await _all_or_none(self._load_target(), self._load_drafter())
            else:
                await self._load_target()
            self._shares_device = shares_device(self.target.sites, self.drafter.sites, self._threads)

            # Only now is the memory known that is left for the target's cache, from which the drafter sizes its own.
            self.info = await self._start_target(self._config.kv_cache_tokens)
            self.target.up = True
            if self.has_drafter:
                await self._start_drafter()
        except BaseException:
            await self.close()
            raise
        for line in filter(None, (self.info.warning, *(self.info.advice or "").splitlines())):
            logger.warning(line)

        step_seconds = RESTART_STEP_SECONDS + RESTART_STEP_FACTOR * (_now() - began)
        self.target.start_step_seconds = self.drafter.start_step_seconds = step_seconds
        self._run_watcher(self._watch_target())
        if self.has_drafter:
            self._run_watcher(self._watch_drafter())

    async def close(self) -> None:
        """End the actors, and give their hardware back."""
        await _cancel(self._watchers)  # First, or they would restart what is killed.
        self.target.kill()
        self.drafter.kill()
        self._launcher.release()

    # The steps of a start. A restart takes the same ones.

    async def _load_target(self, placement_seconds: float | None = None) -> None:
        """Launch the target's ranks, and have each load its weights."""
        config, target = self._config, self.target
        sites = await target.spawn(placement_seconds)
        device = choose_device(config, "target", sites)
        threads = self._threads.target
        choice = ModelChoice(
            config.target,
            device,
            config.dtype,
            threads,
            config.kernels,
            config.context_length,
            config.allow_fallback,
            config.quantization,
            config.kv_cache_dtype,
        )
        meeting = None
        if len(sites) > 1:
            on_one_node = len({site.node for site in sites}) == 1  # Then the ranks open no port to the network.
            addresses = tuple("127.0.0.1" if on_one_node else site.address for site in sites)
            meeting = await target.start_step(target.remote.convene(addresses))
            target.start_followers(choice, meeting)
        await target.start_step(target.remote.load(choice, meeting, config.draft_model))

    async def _load_drafter(self) -> None:
        """Launch the drafter, and have it load its weights, if it has any."""
        config, drafter = self._config, self.drafter
        sites = await drafter.spawn()
        device = choose_device(config, "drafter", sites)
        call = drafter.remote.load(config.draft_model, device, self._threads.drafter, config.target)
        self._drafter_page_bytes = await drafter.start_step(call)

    async def _start_target(self, cache: int | CacheSize | None) -> TargetInfo:
        """Have the loaded target time its passes, make its cache and start its loop."""
        call = self.target.remote.start(self._config.max_running, cache, self._shares_device, self._drafter_page_bytes)
        return await self.target.start_step(call)

    async def _start_drafter(self) -> None:
        """Have the loaded drafter make its cache and start its loop, and connect it."""
        info, host = self.info, self.drafter.sites[0].address
        call = self.drafter.remote.start(self._config.target, info.vocab_size, info.pages, self._shares_device, host)
        self._drafter_info = await self.drafter.start_step(call)
        self.drafter.up = True
        self._connect()

    def _connect(self) -> None:
        """Tell the target where the drafter is, or not to wait for one. Call it whenever either has come or gone."""
        if self.target.up:
            self.target.remote.connect(self._drafter_info if self.drafter.up else None, self.drafter.incarnation)

    # Watching, and replacing what is lost.

    def _run_watcher(self, watch: Coroutine[Any, Any, None]) -> None:
        watcher = asyncio.create_task(watch)
        watcher.add_done_callback(self._give_up_if_crashed)
        self._watchers.append(watcher)

    def _give_up_if_crashed(self, watcher: asyncio.Task[None]) -> None:
        """Only a bug crashes a watcher. Left alone, the replica would look healthy while its streams hang."""
        if not watcher.cancelled() and (error := watcher.exception()):
            logger.error("supervision failed", exc_info=error)
            self.target.kill()
            self._listener.on_giving_up("the server's supervision failed")

    async def _watch_target(self) -> None:
        """Pass on the target's tokens, and replace it whenever it is lost. It returns only on giving up."""
        while True:
            try:
                while True:
                    report = await self.target.poll()
                    self._listener.on_deltas(report.deltas)
            except LostError as error:
                logger.warning("the target %s; restarting it, and open streams will resume", error)
            self.target.kill()
            self._listener.on_target_lost()

            try:
                await self._restart_target()
            except StartupError as error:
                reason = f"the target cannot be restarted: {error}"
                logger.error(reason)
                self._listener.on_giving_up(reason)
                return
            self.target.up = True
            self._connect()
            self._listener.on_target_back()

    async def _restart_target(self) -> None:
        """Start a target that can take over the lost one's requests, or raise why the last attempt failed."""
        for attempt, delay in enumerate(TARGET_RESTART_DELAYS, 1):
            await asyncio.sleep(delay)
            try:
                await self._load_target(self._config.placement_seconds + SPAWN_SECONDS)
                # The same cache, because requests were accepted on the promise of its size.
                info = await self._start_target(self.info.cache)
                if info.fingerprint != self.info.fingerprint:  # It would go on with other text.
                    raise StartupError("its files or its hardware have changed")
                return
            except StartupError as error:
                self.target.kill()
                # With no place for it, streams are better off resuming on another replica than waiting here.
                if isinstance(error, UnplacedError) or attempt == len(TARGET_RESTART_DELAYS):
                    raise

    async def _watch_drafter(self) -> None:
        """Poll the drafter, and replace it whenever it is lost."""
        backoff = 0
        while True:
            since = _now()  # When this attempt began, or once it is up, when it came up.
            try:
                if not self.drafter.up:
                    await self._load_drafter()
                    await self._start_drafter()
                    since = _now()
                while True:
                    await self.drafter.poll()
            except (LostError, StartupError) as error:
                logger.warning("lost the drafter (%s); streams go on without it until it is back", error)
            self.drafter.kill()
            self._connect()

            # Loading takes CPU from the target, so a drafter that keeps dying is restarted ever more slowly.
            lasted = _now() - since > LONGEST_BACKOFF_SECONDS
            backoff = 0 if lasted else min(2 * backoff + 1, LONGEST_BACKOFF_SECONDS)
            await asyncio.sleep(backoff)


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _all_or_none(*steps: Coroutine[Any, Any, None]) -> None:
    """Run the steps side by side. The first to fail cancels the others, and its own error is raised."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
