"""Each test fails when Django or DRF changes a private name that `compat/` relies on."""

import io
import sys

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.middleware import AuthenticationMiddleware
from django.contrib.sessions.backends.signed_cookies import SessionStore
from django.core.cache.backends.locmem import LocMemCache
from django.http import HttpResponse, StreamingHttpResponse
from django.test.utils import setup_test_environment, teardown_test_environment
from django.urls import path
from django.utils.decorators import method_decorator
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.openapi import AutoSchema
from rest_framework.decorators import api_view
from rest_framework.parsers import JSONParser
from rest_framework.request import Request

from django_throttlekit.compat import decorators, http, restframework, testrunner, wrapping
from django_throttlekit.compat.http import ExtendedHeaders, has_any_header
from tests.project.views import Api, ok


def test_method_decorator_tries_a_dummy_and_keeps_its_decorators_innermost_first():
    tried = []

    def outer(view):
        tried.append(decorators.is_trial(view))
        return view

    def inner(view):
        return view

    method, found = decorators.inside_method_decorator(method_decorator([outer, inner])(Api.get))
    assert (tried, method, list(found)) == ([True], Api.get, [inner, outer])


def test_api_view_keeps_its_function_in_each_handler():
    assert decorators.inside_api_view(api_view()(ok).cls.get) is ok


def test_a_request_is_served_only_once_the_urlconf_is_imported(
    settings, monkeypatch, tmp_path, web
):
    (tmp_path / "lazy_urls.py").write_text(
        "from django.http import HttpResponse\n"
        "from django.urls import path\n"
        "from django_throttlekit.compat.decorators import serving_request\n"
        "at_import = serving_request()\n"
        "urlpatterns = [path('', lambda request: HttpResponse(f'{at_import} {serving_request()}'))]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lazy_urls", raising=False)
    settings.ROOT_URLCONF, settings.MIDDLEWARE = "lazy_urls", []
    assert web.get("/").text == "False True"


async def load_async(request):
    return await request.auser()


@pytest.mark.parametrize("load", [lambda request: request.user.pk, async_to_sync(load_async)])
def test_a_lazy_user_is_known_once_it_is_loaded(rf, load):
    request = rf.get("/")
    request.session = SessionStore()
    AuthenticationMiddleware(ok).process_request(request)
    assert http.loaded_user(request) is None
    load(request)
    assert http.loaded_user(request).is_anonymous


def test_a_peek_at_the_body_leaves_the_stream_unread(rf):
    request = rf.post("/", b"abc", "text/plain")
    with http.peek_at_body(request) as body:
        assert isinstance(body, io.IOBase)
        assert body.read() == b"abc"
    assert request.body == b"abc"


def test_closing_a_response_runs_its_closers(db):
    response, closed = StreamingHttpResponse([]), []
    http.on_close(response, lambda: closed.append(True))
    response.close()
    assert closed == [True]


def test_drfs_request_holds_djangos_and_what_it_has_parsed(rf):
    plain = rf.post("/", {"a": 1}, "application/json")
    request = Request(plain, [JSONParser()])
    assert restframework.plain_request(request) is plain
    assert not isinstance(restframework.parsed_data(request), dict)
    assert request.data == restframework.parsed_data(request) == {"a": 1}


def test_drfs_dispatch_calls_the_methods_that_we_wrap(rf):
    called = []

    def noting(method, *args, **kwargs):
        called.append(method.__name__)
        return method(*args, **kwargs)

    class View(Api):
        throttle_classes = []

        def get(self, request):
            for name in "handle_exception", "raise_uncaught_exception", "finalize_response":
                wrapping.wrap_on_instance(self, name, noting)
            return HttpResponse(1 / int(request.GET["n"]))

    wrapping.wrap_on_class(View, "check_throttles", noting)
    View.as_view()(rf.get("/?n=1"))
    with pytest.raises(ZeroDivisionError):
        View.as_view()(rf.get("/?n=0"))
    assert called == [
        *("check_throttles", "finalize_response"),
        *("check_throttles", "handle_exception", "raise_uncaught_exception"),
    ]


def test_spectacular_makes_each_operation_with_its_view_at_hand(monkeypatch):
    monkeypatch.setattr(AutoSchema, "get_operation", AutoSchema.get_operation)
    seen = []

    def watch(get_operation, schema, *args):
        operation = get_operation(schema, *args)
        seen.append((type(schema.view), schema.path, schema.method))
        return operation

    wrapping.wrap_on_class(AutoSchema, "get_operation", watch)
    SchemaGenerator(patterns=[path("a/", Api.as_view())]).get_schema(public=True)
    assert seen == [(Api, "/a/", "GET"), (Api, "/a/", "POST")]


def test_the_test_environment_can_be_told():
    assert testrunner.under_test()
    teardown_test_environment()
    try:
        assert not testrunner.under_test()
    finally:
        setup_test_environment(debug=False)


def test_clearing_a_cache_can_be_heard():
    backend, heard = type("Own", (LocMemCache,), {}), []
    wrapping.wrap_on_class(backend, "clear", lambda clear, cache: heard.append(True))
    backend("own", {}).clear()
    assert heard == [True]


def test_extended_headers_read_as_if_each_had_been_set():
    ours, usual = HttpResponse(), HttpResponse(headers={"X-Extra": "1"})
    assert not has_any_header(ours, frozenset(["x-extra"]))
    ours.headers = ExtendedHeaders(ours.headers, {"X-Extra": "1"})
    assert has_any_header(ours, frozenset(["x-extra"]))
    assert (ours["x-extra"], ours.headers._store) == ("1", usual.headers._store)
    assert dict(ours.items()) == dict(usual.items()) and ours.items() == usual.items()
