import pytest
from django.conf.urls.i18n import i18n_patterns
from django.urls import include, path
from django.utils.translation import override

from tests.project.views import ok
from tests.support import left


@pytest.mark.parametrize(
    ("options", "limited", "free"),
    [
        (
            {"paths": "/*", "exclude": "/healthz"},
            ["/", "/healthz-report", "/no/such/%0Apage"],
            ["/healthz", "/healthz/"],
        ),
        ({"paths": ["/signin"]}, ["/signin", "/signin/"], ["/signing", "/"]),
        ({"paths": ["/signin/"]}, ["/signin", "/signin/"], ["/signin/x"]),
        ({"paths": "/api/*, *.csv"}, ["/api", "/api/", "/api/a/b", "/x/y.csv"], ["/apiary"]),
        ({"paths": "/"}, ["/"], ["/ok/"]),
        ({"views": "item"}, ["/items/1/", "/items/2/"], ["/ok/", "/nowhere/"]),
        ({"views": "shop:*", "exclude": "shop:free"}, ["/shop/a/"], ["/shop/free/", "/ok/"]),
        ({"paths": "/*", "exclude": ["ok"]}, ["/async/", "/" + "x" * 2000], ["/ok/"]),
        ({}, [], ["/ok/"]),
    ],
)
def test_a_policy_is_one_counter_for_all_that_it_matches(
    configure, mount, web, options, limited, free
):
    mount(
        path("shop/", include(([path("a/", ok, name="a"), path("free/", ok, name="free")], "shop")))
    )
    configure(p={"rate": "9/h", **options})
    assert [left(web.get(url)) for url in limited] == [8, 7, 6, 5][: len(limited)]
    assert not any(web.get(url).has_header("RateLimit") for url in free)


def test_get_covers_head_and_unsafe_covers_writes(configure, client):
    configure(
        read={"rate": "9/h", "paths": "/*", "method": "get"},
        write={"rate": "5/h", "paths": "/*", "method": "unsafe"},
    )
    assert [
        left(client.generic(method, "/ok/")) for method in ("GET", "HEAD", "POST", "DELETE")
    ] == [8, 7, 4, 3]
    assert not client.options("/ok/").has_header("RateLimit")


def test_a_view_is_matched_in_every_language(configure, mount, settings, client):
    settings.MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware", *settings.MIDDLEWARE]
    mount(*i18n_patterns(path("page/", ok, name="page")))
    configure(p={"rate": "9/h", "views": "page"})
    with override("en"):
        assert [left(client.get(f"/{language}/page/")) for language in ("en", "fr", "en")] == [
            8,
            7,
            6,
        ]
