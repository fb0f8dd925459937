"""The two ways to work off the request: a periodic runner, and a bounded pool.

Each user has an instance of its own, so that a server that hangs holds up nothing else.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from django_throttlekit.compat.servers import will_fork_unseen
from django_throttlekit.errors import log_seldom

T = TypeVar("T")
IDLE = 2.0  # seconds after which a pool's thread with no job ends, and its connection with it
RETRY = 60.0  # the most seconds before a periodic job that failed is tried again


def run_logged(name: str, work: Callable[[], object]) -> None:
    """Run work that has no caller to handle its error, and log that."""
    try:
        work()
    except Exception:
        log_seldom(name, "%s failed, and will be tried again.", name, trace=True)


class Periodic:
    """A job that is called often, and does its work at most once in `every` seconds.

    The work returns a true value if more is left to do, and is then due again at once.
    """

    def __init__(self, work: Callable[[], object], every: float, *, first: float = 0) -> None:
        self._work, self._every = work, every
        self._due_at = time.monotonic() + first

    def __call__(self) -> None:
        began = time.monotonic()
        if began >= self._due_at:
            self._due_at = began + min(self._every, RETRY)
            self._due_at = began if self._work() else began + self._every


class Runner:
    """Runs a job on a thread: at once, then at intervals and when woken, while it is `needed`."""

    def __init__(
        self,
        name: str,
        interval: float,
        job: Callable[[], object],
        needed: Callable[[], bool] = lambda: True,
    ) -> None:
        self._name, self._interval = f"throttlekit-{name}", interval
        self._job, self._needed = job, needed
        self._thread: threading.Thread | None = None
        self._woken, self._lock = threading.Event(), threading.Lock()
        self._stopped = False

    @property
    def running(self) -> bool:
        thread = self._thread
        return thread is not None and thread.is_alive()

    def start(self) -> bool:
        """Start the thread, unless it runs or cannot. True if this call started it."""
        with self._lock, suppress(RuntimeError):
            if not (self._thread or self._stopped or will_fork_unseen()):
                self._thread = _start_thread(self._name, partial(self._run, os.getpid()))
                return True
        return False

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        with self._lock:
            self._stopped, thread = True, self._thread
        self.wake()
        if thread:
            thread.join(1)  # so that it does not reopen what is closed next

    def _run(self, pid: int) -> None:
        while self._goes_on():
            run_logged(self._name, self._job)
            self._woken.wait(self._interval)
            self._woken.clear()
            _halt_if_forked(pid)

    def _goes_on(self) -> bool:
        with self._lock:
            if self._stopped or not self._needed():
                self._thread = None
            return self._thread is not None


class _Task(NamedTuple):
    job: Callable[[], Any]
    future: Future[Any]


class Pool:
    """Runs jobs on up to `size` threads, which end when idle. Further jobs wait in order.

    ThreadPoolExecutor would not do: its threads never end, and one that is stuck keeps the process
    from exiting.
    """

    def __init__(self, name: str, size: int, on_exit: Callable[[], None] = lambda: None) -> None:
        """Each thread calls `on_exit` as it ends, to close the connections that it owns."""
        self._name, self._room, self._on_exit = f"throttlekit-{name}", size, on_exit
        # The inboxes of idle threads. The latest is used first, so that spare ones can end.
        self._idle: list[queue.SimpleQueue[_Task | None]] = []
        self._backlog: deque[_Task] = deque()
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._lock = threading.RLock()

    def submit(self, job: Callable[..., T], *arguments: object) -> Future[T]:
        """Run a job on a thread. Raises RuntimeError if it needs a new one, and none can start."""
        task = _Task(partial(job, *arguments), Future())
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
            elif self._room:
                serve = partial(self._serve, task, os.getpid())
                self._threads.add(_start_thread(self._name, serve))
                self._room -= 1
            else:
                self._backlog.append(task)
        return task.future

    def start(self, job: Callable[[], object]) -> None:
        """Run a job that nobody waits for: on a thread, or here if none may outlast this call."""
        if not will_fork_unseen():
            with suppress(RuntimeError):
                self.submit(run_logged, self._name, job)
                return
        job()

    def close(self) -> None:
        """End the idle threads. The pool stays usable."""
        with self._lock:
            while self._idle:
                self._idle.pop().put(None)
                self._room += 1

    def join_before_fork(self) -> None:
        """Call this once a job's result is in: before uWSGI forks, its thread must have ended."""
        if will_fork_unseen():
            self.close()
            with self._lock:
                threads = list(self._threads)
            for thread in threads:
                thread.join(1)

    def _serve(self, task: _Task | None, pid: int) -> None:
        inbox: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        while task:
            deliver = _carry_out(task)
            with self._lock:  # before the result is out, so that its caller can reuse this thread
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)
            deliver()
            task = self._next_task(inbox)
            _halt_if_forked(pid)
        self._on_exit()

    def _next_task(self, inbox: "queue.SimpleQueue[_Task | None]") -> _Task | None:
        with suppress(queue.Empty):
            return inbox.get(timeout=0 if will_fork_unseen() else IDLE)
        with self._lock:
            if inbox in self._idle:
                self._idle.remove(inbox)
                self._room += 1
                return None
        return inbox.get()  # a caller has just taken this thread


def _carry_out(task: _Task) -> Callable[[], None]:
    """Run a task's job, and give the call that hands its result or error to the future."""
    if not task.future.set_running_or_notify_cancel():
        return lambda: None
    try:
        return partial(task.future.set_result, task.job())
    except BaseException as error:  # raised again in the caller
        return partial(task.future.set_exception, error)


def _start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Raises RuntimeError if the process is ending, or may have no more threads."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def _halt_if_forked(pid: int) -> None:
    """Under gevent a fork copies our threads, which are greenlets.

    A copy must not do the parent's work, and `threading`, which has forgotten it, raises if it
    ends.
    """
    if os.getpid() != pid:
        threading.Event().wait()
