"""Nothing that an operator saves can keep them from undoing it."""

import pytest
from django.contrib.auth.models import Permission

from django_throttlekit.models import Denial, Override, StoredPolicy
from tests.support import statuses
from tests.support.forms import ADMIN, Form, staff

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("storedpolicy", {"rate": "0/min", "paths": "/*"}),
        ("storedpolicy", {"rate": "1/day", "views": "admin:*, ok", "penalty": "1d"}),
        ("storedpolicy", {"rate": "1/day", "paths": "/*", "key": "user", "count_if": "2xx"}),
        ("override", {"who": "127.0.0.0/8"}),
        ("override", {"kind": "user", "who": "admin"}),
    ],
)
def test_an_operator_can_always_undo_what_refuses_them(admin_client, model, fields):
    form = Form(admin_client, f"{ADMIN}{model}/add/")
    assert not form.save(name="new", action="block", **fields).errors
    assert statuses(admin_client, "/ok/", 2)[1] in (403, 429)
    row = f"{ADMIN}{model}/{(StoredPolicy.objects.first() or Override.objects.get()).pk}/"
    denials = Denial.objects.get().count
    for url in "/admin/", f"{ADMIN}{model}/", row + "change/", row + "delete/":
        assert admin_client.get(url).status_code == 200
    assert Denial.objects.get().count == denials
    assert admin_client.get("/admin/auth/user/").status_code in (403, 429)
    assert admin_client.post(row + "delete/", {"post": "yes"}).status_code == 302
    assert statuses(admin_client, "/ok/", 2) == [200, 200]


@pytest.mark.parametrize("permission", [None, "view_storedpolicy", "change_storedpolicy"])
def test_only_those_who_may_change_policies_are_spared(web, django_user_model, permission):
    StoredPolicy.objects.create(name="all", rate="0/h", paths=["/*"])
    user = django_user_model.objects.create(username="staff", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename=permission))
    assert statuses(web, f"{ADMIN}storedpolicy/", 1) == [429]
    web.force_login(user)
    spared = permission == "change_storedpolicy"
    assert statuses(web, f"{ADMIN}storedpolicy/", 1) == [200 if spared else 429]


@pytest.mark.parametrize("permission", ["add_override", "add_storedpolicy", "delete_override"])
def test_the_way_back_includes_a_missing_slash_and_logging_out(settings, permission):
    settings.MIDDLEWARE = ["django.middleware.common.CommonMiddleware", *settings.MIDDLEWARE]
    operator = staff(permission)
    StoredPolicy.objects.create(name="all", rate="0/h", paths=["/*"])
    assert operator.get("/admin", follow=True).status_code == 200
    assert operator.get(f"{ADMIN}override").status_code == 301
    assert operator.get(f"{ADMIN}override/add/").status_code == (
        200 if permission == "add_override" else 403
    )
    assert [operator.get(url).status_code for url in ("/ok", "/admin/auth/user")] == [429, 429]
    assert operator.post("/admin/logout/").status_code == 200
    assert operator.get("/admin").status_code == 429


def test_any_member_of_staff_can_log_out():
    viewer = staff("view_denial")
    StoredPolicy.objects.create(name="all", rate="0/h", paths=["/*"])
    assert viewer.post("/admin/logout/").status_code == 200
