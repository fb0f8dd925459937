"""Canaries for how servers stop. tests/live runs uWSGI's forks, and uvicorn's stop, for real."""

import inspect
import subprocess
import sys

import uvicorn


def test_a_pool_worker_runs_our_job_as_it_ends():
    code = """
import multiprocessing
from django_throttlekit.compat.servers import at_worker_exit

def work():
    at_worker_exit(lambda: print("job", flush=True))

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "job\n"


def test_uvicorn_still_ends_by_raising_the_signal_again():
    assert "raise_signal" in inspect.getsource(uvicorn.Server.capture_signals)
