"""The test project's URLs, in workers that have Prometheus, print `limit_reached` and can block."""

from ipaddress import ip_address

from django.dispatch import receiver
from django.http import HttpResponse
from django.urls import path
from prometheus_client import CollectorRegistry, generate_latest, multiprocess

from django_throttlekit import limiter
from django_throttlekit.signals import limit_reached
from tests.project import urls


@receiver(limit_reached)
def announce(subject, **kwargs):
    print(f"{subject} reached a limit\n", end="", flush=True)


def metrics(request):
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return HttpResponse(generate_latest(registry))


def pause(request):
    limiter.block(None, 600, "partner")
    return HttpResponse(str(limiter.hit("partner").allowed))


def unblock(request, ip):
    return HttpResponse(str(limiter.unblock(ip_address(ip))))


urlpatterns = [
    path("metrics/", metrics),
    path("pause/", pause),
    path("unblock/<ip>/", unblock),
    *urls.urlpatterns,
]
