"""The manual's recipes for nginx, with a real one."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.nginx import Nginx
from tests.support.samples import load, samples
from tests.support.servers import wait_for
from tests.support.site import Site


def test_the_nginx_recipe_counts_visitors_apart_and_its_log_replays():
    recipe = samples("docs/deploying.md", "Behind nginx")
    settings = {"THROTTLEKIT": {"POLICIES": {"site": {"rate": "60/min", "paths": ["/*"]}}}}
    exec(recipe["settings.py"], settings)
    with (
        Site(workers=2, THROTTLEKIT=settings["THROTTLEKIT"]) as site,
        Nginx(recipe["nginx"], site) as nginx,
    ):

        def get(source, forged):
            with closing(
                http.client.HTTPConnection("127.0.0.1", nginx.port, 10, (source, 0))
            ) as client:
                client.request("GET", "/ok/", headers={"X-Forwarded-For": f"203.0.113.{forged}"})
                return client.getresponse().status

        for source in "127.0.0.2", "127.0.0.3":
            assert [get(source, n) for n in range(61)] == [200] * 60 + [429]
        nginx.stop()
        report = site.manage("throttlekit", "replay", nginx.dir / "access.log").stdout
    assert "Would deny 2 of 122 requests, from 2 of 2 clients." in report


def test_behind_a_busy_worker_searches_are_shed_and_other_pages_are_served():
    recipe = samples("docs/under-attack.md", "A crowd of crawlers")
    settings = load('THROTTLEKIT = {"POLICIES": {}}\n' + recipe["settings.py"]).THROTTLEKIT
    with (
        Site(workers=1, arguments=["--threads", "1"], THROTTLEKIT=settings) as site,
        Nginx(recipe["nginx"], site) as nginx,
        ThreadPoolExecutor(8) as pool,
    ):

        def get(path):
            with closing(http.client.HTTPConnection("127.0.0.1", nginx.port, 30)) as client:
                # nginx must overwrite this stamp, which says that the request has not waited.
                client.request("GET", path, headers={"X-Request-Start": "t=9999999999"})
                return client.getresponse().status

        assert get("/search/") == 404  # the project has no such page, so the view was reached
        pool.submit(get, "/slow/?seconds=2")
        wait_for(lambda: "slow view starts" in site.log())
        assert list(pool.map(get, ["/search/", "/ok/"] * 3)) == [503, 200] * 3
        assert get("/search/") == 404
