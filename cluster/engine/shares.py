"""How tenants share a replica: its places, its turns at the target, and their own limits. It has no I/O and no clock.

Of the places and of the running requests, an eighth is *headroom*, which only a tenant below its equal share may take.
So while one floods, another still finds a place, and its request starts at once.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil, inf

from foredraft.cluster.api.tenants import Tenant
from foredraft.decoding.errors import InvalidRequestError, OverloadedError, RateLimitError
from foredraft.decoding.request import Request


class Shares:
    """A request holds a place from `add` to `remove`. It waits here until `take_turns` gives it to the target."""

    def __init__(self, capacity: int, max_running: int, clock: Callable[[], float]) -> None:
        self._capacity, self._max_running, self._clock = capacity, max_running, clock
        self._tenants: dict[str, Tenant] = {}  # By the id of each request.
        self._in_reserved_places: set[str] = set()  # Those whose places are counted as reserved, and stay so.
        # These are by the tenants' names.
        self._places: Counter[str] = Counter()  # Held or reserved.
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, OrderedDict[str, Request]] = {}  # The longest unserved first. None is empty.
        self._debts: dict[str, tuple[float, float]] = {}  # The tokens that it had spent and not earned back, and when.

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def check_room(self, tenant: Tenant, count: int) -> None:
        """Raise if the tenant may not have that many more places now."""
        own, most = self._places[tenant.name], tenant.max_open_requests
        if most is not None and count > most:
            raise InvalidRequestError(f"the call has {count} choices, and its key may have {most} open requests")
        if most is not None and own + count > most:
            raise RateLimitError(f"this key has reached its limit of {most} open requests")
        if tenant.tokens_per_minute and self._debt(tenant) >= tenant.tokens_per_minute:
            raise RateLimitError(f"this key has reached its limit of {tenant.tokens_per_minute} tokens a minute")
        if self._places.total() + count > self._capacity:
            raise OverloadedError(f"the queue is full: max_running and max_queued allow {self._capacity} requests")
        if not _may_take(count, own, self._places.total(), self._capacity, tenant):
            raise OverloadedError("the queue is full, but for the places that are kept for other tenants")

    def reserve(self, tenant: Tenant, places: int) -> None:
        """Count places as the tenant's before its requests come. A negative number gives them back."""
        self._places[tenant.name] += places

    def add(self, requests: Sequence[Request], tenant: Tenant, in_reserved_places: bool = False) -> None:
        """Queue the requests of one call. The choices of a prompt come in a row, and are charged for it once."""
        last_choice = inf
        for request in requests:
            self._tenants[request.id] = tenant
            if in_reserved_places:
                self._in_reserved_places.add(request.id)
            else:
                self._places[tenant.name] += 1
            self._waiting.setdefault(tenant.name, OrderedDict())[request.id] = request
            has_new_prompt, last_choice = request.choice <= last_choice, request.choice
            self.charge(request.id, len(request.output) + (len(request.prompt) if has_new_prompt else 0))

    def remove(self, request_id: str) -> None:
        """Free a request's place. A second call does nothing."""
        if (tenant := self._tenants.pop(request_id, None)) is None:
            return
        if request_id in self._in_reserved_places:
            self._in_reserved_places.remove(request_id)
        else:
            self._places[tenant.name] -= 1
        queue = self._waiting.get(tenant.name, OrderedDict())
        if queue.pop(request_id, None) is None:
            self._running[tenant.name] -= 1
        elif not queue:
            del self._waiting[tenant.name]

    def charge(self, request_id: str, tokens: int) -> None:
        if (tenant := self._tenants.get(request_id)) and tenant.tokens_per_minute:
            self._debts[tenant.name] = self._debt(tenant) + tokens, self._clock()

    def take_turns(self) -> list[Request]:
        """The requests that may go to the target now: the highest priority first, then who has the fewest running."""
        started = []
        while ready := [tenant for tenant in map(self._tenant_of, self._waiting.values()) if self._may_run(tenant)]:
            name = min(ready, key=lambda tenant: (-tenant.priority, self._running[tenant.name])).name
            queue = self._waiting.pop(name)
            _, request = queue.popitem(last=False)
            if queue:
                self._waiting[name] = queue
            is_outnumbered = 2 * self._running[name] < max(self._running.values(), default=0)
            started.append(replace(request, urgent=True) if is_outnumbered else request)
            self._running[name] += 1
        return started

    def _tenant_of(self, queue: OrderedDict[str, Request]) -> Tenant:
        return self._tenants[next(iter(queue))]

    def _may_run(self, tenant: Tenant) -> bool:
        if tenant.among == 1:  # The target has a queue of its own, which saves a message between two requests.
            return True
        own, total = self._running[tenant.name], self._running.total()
        return total < self._max_running and _may_take(1, own, total, self._max_running, tenant)

    def _debt(self, tenant: Tenant) -> float:
        debt, since = self._debts.get(tenant.name, (0.0, 0.0))
        return max(debt - (self._clock() - since) * (tenant.tokens_per_minute or 0) / 60, 0.0)


def _may_take(count: int, own: int, total: int, size: int, tenant: Tenant) -> bool:
    """Whether `count` more leave the headroom of something of that `size` alone, or are within the tenant's share."""
    is_within_share = own + count <= max(size // tenant.among, 1)
    return is_within_share or total + count <= size - ceil(size / 8)
