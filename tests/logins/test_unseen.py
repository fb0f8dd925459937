"""Code that counts the backends, or takes the first, works as it does without the guard."""

import pytest
from django.conf import settings as project
from django.contrib.auth import authenticate, get_backends, login
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import User
from django.contrib.auth.tokens import default_token_generator
from django.contrib.auth.views import PasswordResetConfirmView
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path
from django.utils.http import urlsafe_base64_encode

from tests.logins.conftest import GUARD, MODEL, attempts

pytestmark = pytest.mark.usefixtures("guarded")


def test_the_setting_holds_only_real_backends(admin_user):
    assert project.AUTHENTICATION_BACKENDS == [MODEL]
    assert [type(backend) for backend in get_backends()] == [ModelBackend]
    assert list(User.objects.with_perm("auth.view_user")) == [admin_user]


def test_a_plain_login_works(mount, ada, client):
    mount(sign_up=lambda request: login(request, ada) or HttpResponse())
    client.post("/sign_up/")
    assert client.get("/admin/").status_code == 200


def test_a_password_reset_can_sign_in(mount, ada, client):
    view = PasswordResetConfirmView.as_view(post_reset_login=True, success_url="/admin/")
    mount(path("reset/<uidb64>/<token>/", view))
    uid, token = urlsafe_base64_encode(b"%d" % ada.pk), default_token_generator.make_token(ada)
    form = client.get(f"/reset/{uid}/{token}/").url
    client.post(form, {"new_password1": "n3w-word", "new_password2": "n3w-word"})
    assert client.get("/admin/").status_code == 200


def test_a_session_that_names_the_guard_is_signed_out(ada, client):
    client.force_login(ada, backend=GUARD)
    assert client.get("/admin/").status_code == 302


def test_the_guard_follows_a_tests_settings():
    with override_settings(AUTHENTICATION_BACKENDS=[MODEL]):
        assert attempts(6) == [200] * 6
    assert attempts(6) == [200] * 5 + [429]


def test_an_app_that_adds_a_backend_later_leaves_the_guard_on():
    project.AUTHENTICATION_BACKENDS = [*project.AUTHENTICATION_BACKENDS, MODEL]
    assert attempts(6) == [200] * 5 + [429]


def test_a_guard_that_the_app_has_not_taken_up_says_so():
    project.AUTHENTICATION_BACKENDS = [GUARD, MODEL]
    with pytest.raises(ImproperlyConfigured, match="INSTALLED_APPS"):
        authenticate(username="ada", password="guess")
