"""The circuit breaker, which stands around every store. Each node has a circuit of its own."""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence

from django_throttlekit.core import clock
from django_throttlekit.core.background import Pool
from django_throttlekit.core.metrics import Metrics
from django_throttlekit.core.types import Answer, Charge, Op
from django_throttlekit.errors import logger
from django_throttlekit.stores.base import PATIENCE, Busy, Late, NotApplied, Store, StoreError

COOL_DOWN = 0.5  # seconds between probes
_STALE = 5.0  # seconds after which a failed probe says nothing of the present
_STALE_WAIT = 0.25  # how long a call then waits for a new one


class Circuit:
    def __init__(self, node: str, width: int) -> None:
        self.node = node
        self.error: str | None = None  # why the node is down
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each call in flight
        for _ in range(width):
            self.permits.put(None)


class Breaker:
    """Bounds the calls in flight. After a failure it refuses at once, until a probe succeeds.

    Waiting for a permit is no failure, or a flood could switch the store off.
    """

    def __init__(self, store: Store, metrics: Metrics, threaded: bool) -> None:
        self.store = store
        self.error: str | None = None  # why the store, or one of its nodes, is down
        self.changes: deque[tuple[float, str | None]] = deque(maxlen=20)  # (time, error)
        self.recoveries = 0
        self.skew = 0  # how far the store's clock was ahead of this host's at the last probe
        self._metrics, self._prober = metrics, Pool("probe", 1) if threaded else None
        self._whole = Circuit("", store.width)
        self._circuits = {"": self._whole}
        self._probe_at = 0.0
        self._probing, self._changing = threading.Lock(), threading.Lock()

    def circuit(self, subject: str) -> Circuit:
        if not self.store.scattered:
            return self._whole
        node = self.store.node(subject)
        circuits = self._circuits
        return circuits.get(node) or circuits.setdefault(node, Circuit(node, self.store.width))

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        """`call`, for a caller that has no use for a late answer."""
        if self.error:
            self.probe_if_due(self.circuit(charges[0].subject))
        try:
            return self.call(op, charges)
        except Late as late:
            raise late.in_doubt() from None

    def call(self, op: Op, charges: Sequence[Charge]) -> Answer:
        circuit = self.circuit(charges[0].subject)
        try:
            circuit.permits.get(True, PATIENCE)
        except queue.Empty:
            raise Busy from None
        if reason := circuit.error:  # also if it failed while this call waited for a permit
            circuit.permits.put(None)
            raise NotApplied(reason)
        started = self._metrics.on and time.perf_counter()
        try:
            return self.store.run(op, charges)
        except StoreError as error:
            self._fail(self.circuit(charges[0].subject), error)  # a cluster's map may be new
            raise
        finally:
            circuit.permits.put(None)
            if started:
                self._metrics.store_time(self.store.name, time.perf_counter() - started)

    async def acall(self, op: Op, charges: Sequence[Charge]) -> Answer | None:
        """`call` on the event loop itself, or None if it would have to block."""
        circuit = self.circuit(charges[0].subject)
        if circuit.error:
            return None
        try:
            circuit.permits.get_nowait()
        except queue.Empty:
            return None
        answer, started = None, self._metrics.on and time.perf_counter()
        try:
            if call := self.store.start(op, charges):
                answer = await call
        except StoreError as error:
            self._fail(circuit, error)
            raise
        finally:
            circuit.permits.put(None)
        if answer and started:
            self._metrics.store_time(self.store.name, time.perf_counter() - started)
        return answer

    def probe_if_due(self, circuit: Circuit) -> None:
        """Start a probe. After a quiet spell, a call whose node is down waits a moment for it."""
        overdue = time.monotonic() - self._probe_at
        if overdue < 0 or not self._probing.acquire(blocking=False):
            return
        if self._prober:
            self._prober.start(self._probe)
        else:
            self._probe()
        if overdue > _STALE and circuit.error and self._probing.acquire(timeout=_STALE_WAIT):
            self._probing.release()

    def probe_here(self) -> None:
        """Probe on this thread, if that is due."""
        due = self.error and time.monotonic() >= self._probe_at
        if due and self._probing.acquire(blocking=False):
            self._probe()

    def _probe(self) -> None:
        try:
            for circuit in [each for each in list(self._circuits.values()) if each.error]:
                try:
                    self.skew = self.store.probe(circuit.node)[0] - clock.now()
                    self._change(circuit, None)
                except StoreError as error:
                    error.in_doubt()
                    self.store.drop(circuit.node)
                except Busy:
                    self._change(circuit, None)  # contention is no outage
        finally:
            self._probe_at = time.monotonic() + COOL_DOWN
            self._probing.release()

    def _fail(self, circuit: Circuit, error: StoreError) -> None:
        self._probe_at = time.monotonic() + COOL_DOWN
        self._change(circuit, str(error))
        self._metrics.store_error(self.store.name)
        self.store.drop(circuit.node)

    def _change(self, circuit: Circuit, error: str | None) -> None:
        if error and circuit.node:
            error = f"{circuit.node}: {error}"
        with self._changing:
            if bool(error) == bool(circuit.error):
                return
            self.recoveries += not error
            circuit.error = error
            self.error = next((c.error for c in list(self._circuits.values()) if c.error), None)
            self.changes.append((time.time(), error))
        if error:
            logger.error(
                "The %s store is down (%s). ON_STORE_ERROR applies.", self.store.name, error
            )
        else:
            node = f" ({circuit.node})" if circuit.node else ""
            logger.warning("The %s store is back in use%s.", self.store.name, node)
