import pytest


@pytest.fixture
def guard(settings, configure):
    backends = settings.AUTHENTICATION_BACKENDS
    settings.AUTHENTICATION_BACKENDS = ["django_throttlekit.auth.LoginGuard", *backends]
    configure()


@pytest.fixture
def ada(django_user_model):
    name = {"first_name": "Ada", "last_name": "Lovelace"}
    return django_user_model.objects.create_user("ada", "ada@example.com", "right", **name)
