"""The configuration of gunicorn for the test sites."""

import gc
import os
from importlib import import_module

LIBRARIES = ["django.core.wsgi", "django.test", "rest_framework.serializers", "redis"]


def on_starting(server):
    """Import once what each worker would. Without --preload, each still loads the site and us."""
    is_benchmark = "PYTEST_CURRENT_TEST" not in os.environ  # which must run as a real site does
    if not (server.cfg.preload_app or is_benchmark):
        for name in LIBRARIES:
            import_module(name)
        gc.freeze()  # or a worker's first collection would copy each of their pages


def post_worker_init(worker):
    """Say that the worker has started, in uvicorn's words."""
    worker.log.info("Application startup complete.")
