"""Python imports this as it starts, in each of the several hundred processes that the tests run.

Most of them do little but import Django, and would spend a third of their time in the garbage
collector, looking through its modules. tests/conftest.py puts this folder on PYTHONPATH.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)  # the first to be registered is the last to run
