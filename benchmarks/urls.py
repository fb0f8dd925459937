"""The views that wrk calls."""

from django.http import HttpResponse
from django.urls import path
from django_ratelimit.core import is_ratelimited
from django_ratelimit.decorators import ratelimit as theirs

from benchmarks.views import abare, bare
from django_throttlekit import ratelimit


def their_async(rate):
    # Its decorator cannot wrap an async view, so this blocks the loop, which costs it least.
    async def view(request):
        over = is_ratelimited(request, "async", key="ip", rate=rate, increment=True)
        return HttpResponse("ok", status=429 if over else 200)

    return view


urlpatterns = [path("gunicorn/none", bare), path("uvicorn/none", abare)]
for suffix, rate in ("", "100000/10s"), ("/tight", "5/h"):
    urlpatterns += [
        path(f"gunicorn/throttlekit{suffix}", ratelimit(rate)(bare)),
        path(f"uvicorn/throttlekit{suffix}", ratelimit(rate)(abare)),
        path(f"gunicorn/django-ratelimit{suffix}", theirs(key="ip", rate=rate)(bare)),
        path(f"uvicorn/django-ratelimit{suffix}", their_async(rate)),
    ]
