import gc
import os
import sys
import tempfile
import types
import uuid

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.views import LoginView
from django.core import checks
from django.test import AsyncClient, Client
from django.urls import path

from django_throttlekit import drf, errors
from django_throttlekit.policies import sharing
from django_throttlekit.policies.policy import Policy, in_code
from django_throttlekit.runtime import lifetime
from django_throttlekit.runtime.lifetime import discard_runtime
from django_throttlekit.signals import threshold_reached
from django_throttlekit.stores import selection
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.testing import manual_clock
from tests.project import urls
from tests.support import servers
from tests.support.environment import STARTUP, python_path
from tests.support.samples import load, samples

START = 1_800_000_000  # 2027-01-15 08:00:00 UTC
_PROJECTS_POLICIES = in_code.all()

# The files in these take longest. One that began last would leave the other workers idle.
SLOW = ("tests/projects/", "tests/live/", "tests/logins/test_workers.py", "tests/test_testing.py")


def pytest_configure():
    """Spare this process, and those that it starts, from compiling and from collecting garbage."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ["PYTHONPATH"] = python_path(STARTUP)
    gc.set_threshold(50_000)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW))


@pytest.fixture(scope="session", autouse=True)
def _own_temporary_folder(pytestconfig, tmp_path_factory):
    """Workers leave lock files in the temporary folder, so a run has one that it removes."""
    tmp_path_factory.getbasetemp()  # stays where it was, to be looked at after a failure
    folder = tempfile.TemporaryDirectory(prefix="tk-", ignore_cleanup_errors=True)
    pytestconfig.add_cleanup(folder.cleanup)
    os.chmod(folder.name, 0o1777)  # under root, the databases run as nobody
    os.environ["TMPDIR"] = tempfile.tempdir = folder.name


def _shared(server):
    @pytest.fixture(scope="session")
    def fixture():
        with server() as running:
            yield running

    return fixture


shared_redis = _shared(servers.Redis)
second_redis = _shared(servers.Redis)
sentinel = _shared(servers.Sentinel)
cluster = _shared(servers.Cluster)
memcached = _shared(servers.Memcached)
postgres = _shared(servers.Postgres)


@pytest.fixture
def redis_server(shared_redis):
    shared_redis.call("FLUSHALL")
    return shared_redis


@pytest.fixture
def on_redis(settings, redis_server):
    settings.CACHES = {"default": redis_server.cache()}
    return redis_server


@pytest.fixture(autouse=True)
def _log_afresh():
    errors._quiet_until.clear()


@pytest.fixture(autouse=True)
def _forget_policies(request, monkeypatch):
    """A test sees the policies of the project and of its own module, and not other tests'."""
    shared = {name: same.copy() for name, same in sharing._shared._by_name.items()}
    monkeypatch.setattr(sharing._shared, "_by_name", shared)
    monkeypatch.setattr(in_code, "_by_name", {})
    for policy in (*_PROJECTS_POLICIES, *vars(request.module).values()):
        if type(policy) is Policy:
            in_code.add(policy.name, policy)
    drf._policy.cache_clear()


@pytest.fixture
def clock():
    with manual_clock(START) as stopped:
        yield stopped


@pytest.fixture
def configure(settings, tmp_path):
    """configure(site={...}, EXEMPT=[...]): lower case names a policy, and upper case a setting."""

    def apply(**given):
        policies = {name: value for name, value in given.items() if not name.isupper()}
        others = {name: value for name, value in given.items() if name.isupper()}
        settings.THROTTLEKIT = {"STATE_DIR": tmp_path, "POLICIES": policies, **others}

    apply()
    return apply


@pytest.fixture
def production(monkeypatch, configure, transactional_db):
    """As outside a test runner: the embedded store, background threads, remembered denials."""
    monkeypatch.setattr(lifetime, "under_test", lambda: False)
    monkeypatch.setattr(selection, "_memory", MemoryStore())
    yield
    discard_runtime()


@pytest.fixture
def mount(settings, monkeypatch):
    """mount(a=view) serves the view at /a/, under the URL name "a"."""

    def apply(*patterns, **views):
        module = types.ModuleType(f"urls_{uuid.uuid4().hex}")
        named = [path(f"{name}/", view, name=name) for name, view in views.items()]
        module.urlpatterns = [*patterns, *named, *urls.urlpatterns]
        monkeypatch.setitem(sys.modules, module.__name__, module)
        settings.ROOT_URLCONF = module.__name__

    return apply


@pytest.fixture
def notices():
    heard = []

    def hear(policy, subject, threshold, usage, **kwargs):
        heard.append((policy, subject, threshold, usage))

    threshold_reached.connect(hear)
    yield heard
    threshold_reached.disconnect(hear)


@pytest.fixture
def no_middleware(settings):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]


class _OverAsgi:
    def __init__(self):
        self._client = AsyncClient()

    def __getattr__(self, name):
        method = getattr(self._client, name)
        if name not in ("get", "post", "put", "head"):
            return method

        async def send(*args, **kwargs):
            return await method(*args, **kwargs)

        return async_to_sync(send)


@pytest.fixture(params=["wsgi", "asgi"])
def web(request):
    """A test client, once for each kind of handler."""
    return Client() if request.param == "wsgi" else _OverAsgi()


@pytest.fixture
def recipe(settings, monkeypatch, mount):
    """recipe(heading) loads the settings and the `myapp` modules of a section of the manual."""

    def apply(heading, page="docs/recipes.md"):
        blocks = samples(page, heading)
        for name, code in blocks.items():
            if name.startswith("myapp/"):
                monkeypatch.setitem(sys.modules, name[:-3].replace("/", "."), load(code))
        code = blocks.get("settings.py", "")
        before = 'THROTTLEKIT = {"POLICIES": {}}\n' if "THROTTLEKIT[" in code else ""
        for name, value in vars(load(before + code)).items():
            if name.isupper():
                setattr(settings, name, value)
        assert [m for m in checks.run_checks(tags=["throttlekit"]) if m.level > checks.INFO] == []
        return blocks

    monkeypatch.setitem(sys.modules, "myapp", types.ModuleType("myapp"))
    mount(login=LoginView.as_view(template_name="admin/login.html"))
    return apply
