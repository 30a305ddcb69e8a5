"""Starts the target and the drafter, introduces them to each other, and replaces either when it is lost."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from foredraft.actors.remote import DrafterActor, TargetActor
from foredraft.actors.reports import ModelChoice, TargetInfo
from foredraft.cluster.config import NO_DRAFTER, Config
from foredraft.cluster.engine.child import Child, LostError, UnplacedError
from foredraft.cluster.placement.hardware import choose_device, divide_cores, shares_device, usable_cores
from foredraft.cluster.placement.reservation import Reservation
from foredraft.decoding.batch import PAGE_SIZE
from foredraft.decoding.errors import StartupError
from foredraft.decoding.output import Delta

if TYPE_CHECKING:  # They import torch, which the replica does without.
    from foredraft.actors.drafter import Drafter
    from foredraft.actors.target import Target

logger = logging.getLogger(__name__)

TARGET_ATTEMPTS = 3
SPAWN_SECONDS = 90  # For a process to start and import torch.
LONGEST_BACKOFF_SECONDS = 60


class Listener(Protocol):
    def on_deltas(self, deltas: Iterable[Delta]) -> None: ...

    def on_target_lost(self) -> None: ...

    def on_target_back(self) -> None: ...

    def on_giving_up(self, reason: str) -> None: ...


class Supervisor:
    info: TargetInfo

    def __init__(self, config: Config, listener: Listener) -> None:
        self._config = config
        self._listener = listener
        self._reservation = Reservation(config)
        self._threads = divide_cores(config, usable_cores())
        self.target: Child[Target] = Child("target", TargetActor, config.stall_seconds)
        self.drafter: Child[Drafter] = Child("drafter", DrafterActor, config.stall_seconds)
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._reservation.acquire()
        began, drafts = time.monotonic(), self._config.drafter != NO_DRAFTER
        loads = [asyncio.create_task(load()) for load in [self._load_target, *[self._load_drafter] * drafts]]
        try:
            await asyncio.gather(*loads)
            self._shares_device = shares_device(self.target.sites, self.drafter.sites, self._threads)
            self.info = await self._start_target(self._config.kv_cache_tokens)
            self.target.up = True
            if drafts:
                await self._start_drafter()
        except BaseException:
            self._watchers = loads
            await self.close()
            raise
        if self.info.warning:
            logger.warning(self.info.warning)
        self.target.set_up_seconds = self.drafter.set_up_seconds = 120 + 5 * (time.monotonic() - began)
        for watch in [self._watch_target, *[self._watch_drafter] * drafts]:
            self._watchers.append(asyncio.create_task(watch()))
            self._watchers[-1].add_done_callback(self._notice_failure)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        self.target.kill()
        self.drafter.kill()
        self._reservation.release()

    def _notice_failure(self, watcher: asyncio.Task[None]) -> None:
        if not watcher.cancelled() and (error := watcher.exception()):
            logger.error("supervision failed", exc_info=error)
            self.target.kill()
            self._listener.on_giving_up("the server's supervision failed")

    async def _load_target(self, spawn_seconds: float | None = None) -> None:
        config, target, meeting = self._config, self.target, None
        sites = await target.spawn(self._reservation.target_seats, spawn_seconds)
        device = choose_device(config, "target", sites)
        choice = ModelChoice(config.target, device, config.dtype, self._threads.target, config.kernels)
        if len(sites) > 1:
            alone = len({site.node for site in sites}) == 1  # Then the ranks open no port to the network.
            addresses = tuple("127.0.0.1" if alone else site.address for site in sites)
            meeting = await target.set_up(target.remote.convene(addresses))
            target.start_followers(choice, meeting)
        await target.set_up(target.remote.load(choice, meeting, config.draft_model))

    async def _load_drafter(self) -> None:
        config, drafter = self._config, self.drafter
        device = choose_device(config, "drafter", await drafter.spawn([self._reservation.drafter_seat]))
        await drafter.set_up(drafter.remote.load(config.draft_model, device, self._threads.drafter, config.target))

    async def _start_target(self, kv_cache_tokens: int | None) -> TargetInfo:
        starting = self.target.remote.start(self._config.max_running, kv_cache_tokens, self._shares_device)
        return await self.target.set_up(starting)

    async def _start_drafter(self) -> None:
        info = self.info
        starting = self.drafter.remote.start(self._config.target, info.vocab_size, info.pages, self._shares_device)
        self._drafter_context = await self.drafter.set_up(starting)
        self.drafter.up = True
        self._introduce()

    def _introduce(self) -> None:
        target, drafter = self.target, self.drafter
        if target.up and drafter.up:
            drafter.remote.connect(target.handle, target.incarnation)
            target.remote.connect(drafter.handle, drafter.incarnation, self._drafter_context)
        elif target.up:
            target.remote.connect(None, drafter.incarnation, 0)

    async def _watch_target(self) -> None:
        while True:
            try:
                self._listener.on_deltas((await self.target.poll()).deltas)
            except LostError as error:
                logger.warning("the target %s; restarting it, and open streams will resume", error)
                self.target.kill()
                self._listener.on_target_lost()
                if problem := await self._restart_target():
                    logger.error(problem)
                    self._listener.on_giving_up(problem)
                    return
                self.target.up = True
                self._introduce()
                self._listener.on_target_back()

    async def _restart_target(self) -> str | None:
        """Returns why it cannot be done, if it cannot."""
        problem = ""
        for attempt in range(TARGET_ATTEMPTS):
            await asyncio.sleep(2**attempt - 1)
            try:
                await self._load_target(self._config.placement_seconds + SPAWN_SECONDS)
                # The same cache, because requests were accepted on the promise of its size.
                info = await self._start_target(self.info.pages * PAGE_SIZE)
                if info.fingerprint == self.info.fingerprint:
                    return None
                problem = "its files or its hardware have changed"
            except UnplacedError as error:  # Streams are better off resuming on another replica than waiting here.
                self.target.kill()
                return f"the target cannot be restarted: {error}"
            except StartupError as error:
                problem = str(error)
            self.target.kill()
        return f"the target cannot be restarted: {problem}"

    async def _watch_drafter(self) -> None:
        backoff, clock = 0.0, time.monotonic
        while True:
            born = clock()
            try:
                if not self.drafter.up:
                    await self._load_drafter()
                    await self._start_drafter()
                    born = clock()
                while True:
                    await self.drafter.poll()
            except (LostError, StartupError) as error:
                logger.warning("lost the drafter (%s); streams go on without it until it is back", error)
            self.drafter.kill()
            self._introduce()
            # Loading takes CPU from the target, so a drafter that keeps dying is restarted ever more slowly.
            backoff = 0 if clock() - born > LONGEST_BACKOFF_SECONDS else min(2 * backoff + 1, LONGEST_BACKOFF_SECONDS)
            await asyncio.sleep(backoff)
