"""What a scanner that is banned at 100,000 addresses does to a worker and to its other requests."""

import statistics
import time

from django.core.handlers.wsgi import WSGIHandler

from benchmarks.harness import address, configured, project, request, table
from benchmarks.scale import resident_mb

POLICIES = {
    "site": {"rate": "100000/min", "paths": ["/ok/"]},
    "probes": {"rate": "1/h", "paths": ["/.env"], "ban": "1day"},
}
STAGES = [range(0), range(10_000), range(10_000, 50_000), range(50_000, 100_000)]
VISITS = 1000  # in each stage


def stage(handler, scanners):
    """Two probes from each address, with visitors in between. Gives the visitors' microseconds."""
    times = []
    for visit in range(VISITS):
        for number in scanners[visit::VISITS]:
            probes = [handler.get_response(request(address(number), "/.env")) for _ in range(2)]
            assert [response.status_code for response in probes] == [404, 429]
        visitor, started = request(f"192.0.2.{visit % 100}"), time.perf_counter()
        assert handler.get_response(visitor).status_code == 200
        times.append((time.perf_counter() - started) * 1e6)
    return times


def rows():
    from django_throttlekit.models import Override

    handler = WSGIHandler()
    stage(handler, range(0))  # to warm up
    for scanners in STAGES:
        percentiles = statistics.quantiles(stage(handler, scanners), n=100)
        overrides = Override.objects.count()
        yield scanners.stop, round(resident_mb()), overrides, percentiles[49], percentiles[98]


if __name__ == "__main__":
    with project() as redis, configured(redis, POLICIES=POLICIES, TRUSTED_PROXIES=0):
        table(["Addresses so far", "Worker, MB", "Overrides", "A visitor, µs", "p99"], *rows())
