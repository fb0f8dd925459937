"""What compat/auth.py and compat/http.py assume of Django's authentication."""

import pytest
from asgiref.sync import async_to_sync
from django.contrib import auth
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured

from django_throttlekit.compat.auth import filter_backends


class Added:
    def authenticate(self, request):
        return User(pk=1)

    async def aauthenticate(self, request):
        return User(pk=2)


def test_both_forms_of_authenticate_try_the_backends_that_we_give(monkeypatch):
    monkeypatch.setattr(auth, "_get_compatible_backends", auth._get_compatible_backends)
    filter_backends(lambda backends: [(Added(), "added"), *backends])
    users = [auth.authenticate(), async_to_sync(auth.aauthenticate)()]
    assert [(user.pk, user.backend) for user in users] == [(1, "added"), (2, "added")]


def test_a_django_without_that_function_is_refused(monkeypatch):
    monkeypatch.delattr(auth, "_get_compatible_backends")
    with pytest.raises(ImproperlyConfigured, match="this version of Django"):
        filter_backends(list)
