"""The site that the crowd visits. This module is both its URLconf and gunicorn's configuration."""

import os
import time

from django.http import HttpResponse
from django.urls import re_path

from tests.support.gunicorn_hooks import post_worker_init  # noqa: F401 (gunicorn calls it)


def work(request):
    """Sleeps as if it waited for a database. Once a run is over, it lets the queue drain."""
    if time.time() < float(request.GET["until"]):
        time.sleep(float(request.GET["seconds"]))
    return HttpResponse("ok")


urlpatterns = [re_path("", work)]


def pre_request(worker, request):
    """Moves nginx's stamp before Django sees it, as a wrong clock on the proxy would."""
    for index, (name, value) in enumerate(request.headers):
        if name == "X-REQUEST-START":
            stamp = float(value.removeprefix("t=")) + float(os.environ["CLOCK_ERROR"])
            request.headers[index] = name, f"t={stamp:.3f}"
