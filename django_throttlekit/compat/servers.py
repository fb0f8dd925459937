"""How servers and worker pools fork, pause and stop, where they offer no hook for it."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

_sigterm_handler: object = None


def will_fork_unseen() -> bool:
    """Whether this is uWSGI before it forks its workers, which it does without Python's hooks.

    A thread that holds the GIL at that moment, or waits for it, leaves a worker hanging. So until
    then, no thread of ours may outlast the call that started it.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "masterpid"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


def pauses_between_requests() -> bool:
    """Whether threads run only during a request: on AWS Lambda, or in uWSGI without threads."""
    uwsgi = sys.modules.get("uwsgi")
    return "AWS_LAMBDA_FUNCTION_NAME" in os.environ or not getattr(uwsgi, "has_threads", True)


def ends_without_warning() -> bool:
    """Whether this is a daemon of `multiprocessing`, such as a pool's, which is simply killed."""
    multiprocessing = sys.modules.get("multiprocessing")
    process = multiprocessing.current_process() if multiprocessing else None
    # Celery's workers are daemons too, but are of another class, and are told when to stop.
    is_standard = type(process).__module__.startswith("multiprocessing.")
    return bool(process and is_standard and process.daemon)


def at_worker_exit(job: Callable[[], None]) -> None:
    """Run `job` at the end of a pool's worker, whose `os._exit` skips `atexit`."""
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.Finalize(None, job, exitpriority=0)  # its workers run only these
    if celery := sys.modules.get("celery.signals"):
        celery.worker_process_shutdown.connect(job)  # it passes keyword arguments
    if "RQ_JOB_ID" in os.environ:  # RQ forks for each job, and has no hook at all
        leave = os._exit

        def finish_and_leave(status: int) -> NoReturn:
            try:
                job()
            finally:
                leave(status)

        os._exit = finish_and_leave


def at_uvicorn_exit(job: Callable[[], None]) -> None:
    """Uvicorn ends a graceful stop by raising SIGTERM again, which skips `atexit`."""
    global _sigterm_handler
    if "uvicorn" not in sys.modules or threading.current_thread() is not threading.main_thread():
        return
    previous = signal.getsignal(signal.SIGTERM)
    if previous is _sigterm_handler or previous in (None, signal.SIG_IGN):
        return

    def handler(number: int, frame: FrameType | None) -> None:
        job()
        if callable(previous):
            previous(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, _sigterm_handler := handler)
