"""The key `cookie:NAME`, everywhere that reads the table of key kinds."""

import pytest
from django.test import Client

from django_throttlekit import Policy, limiter
from django_throttlekit.errors import ConfigError
from django_throttlekit.models import Override, StoredPolicy
from django_throttlekit.policies.subjects import opaque
from django_throttlekit.runtime.keywatch import FIRST_REQUESTS
from django_throttlekit.support.explain import explain
from tests.support import left, statuses
from tests.support.forms import ADMIN, Form

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _carts(configure):
    configure(carts={"rate": "2/h", "paths": ["/ok/", "/api/"], "key": " Cookie : Cart "})


def get(cookies, path="/ok/", ip="192.0.2.1"):
    return Client().get(path, headers={"Cookie": cookies}, REMOTE_ADDR=ip)


def test_each_value_of_the_cookie_has_one_counter_at_any_address():
    assert left(get("Cart=a")) == 1
    assert left(get("other=1; Cart=a", "/api/", "192.0.2.2")) == 0
    assert get("Cart=a").status_code == 429
    assert left(get("Cart=b")) == 1
    assert not limiter.hit("carts", "a").allowed


def test_a_missing_or_blank_cookie_counts_by_address():
    assert [get(sent).status_code for sent in ("", "Cart=", "cart=a")] == [200, 200, 429]
    assert left(get("", ip="192.0.2.2")) == 1


def test_a_cookie_that_never_arrives_gets_a_warning(configure, client, caplog):
    configure(carts={"rate": "100/h", "paths": "/ok/", "key": "cookie:Cart"})
    statuses(client, "/ok/", FIRST_REQUESTS)
    assert "Check the cookie's name" in caplog.text


@pytest.mark.parametrize(
    ("key", "fix"),
    [("cookie", "cookie:NAME"), ("cookie:a=b", "cookie:NAME"), ("cookie:a ip", "Put commas")],
)
def test_a_wrong_name_is_refused_with_the_fix(key, fix):
    with pytest.raises(ConfigError, match=fix):
        Policy("p", "1/s", key=key)


def test_explain_takes_the_typed_value_for_the_cookie():
    get("Cart=a")
    get("Cart=a")
    found = explain("GET", "/ok/", "192.0.2.9", value="a")
    assert (found.outcome, found.notes) == ("denied", [])
    assert explain("GET", "/ok/", "192.0.2.9", value="b").outcome == "allowed"


def test_an_override_of_the_value_applies_to_the_cookie():
    Override.objects.create(action="block", subject=opaque("a"), policy="carts")
    assert [get(sent).status_code for sent in ("Cart=a", "Cart=b")] == [403, 200]


def test_the_admin_offers_the_key_and_saves_it(admin_client):
    page = f"{ADMIN}storedpolicy/add/?name=carts"
    assert "cookie:NAME" in admin_client.get(page).text
    Form(admin_client, page).save(key="cookie:basket")
    assert StoredPolicy.objects.get().row().options == {"key": ["cookie:basket"]}
    assert [left(get(sent)) for sent in ("basket=a", "basket=b", "basket=a")] == [1, 1, 0]
