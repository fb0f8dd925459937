from importlib import import_module

from django.apps import AppConfig, apps
from django.core.checks import register
from django.core.signals import setting_changed
from django.utils.translation import gettext_lazy as _

from django_throttlekit.logins import policies as login_policies


class ThrottlekitConfig(AppConfig):
    name = "django_throttlekit"
    verbose_name = _("Rate limits")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_throttlekit import checks
        from django_throttlekit.compat.servers import at_uvicorn_exit
        from django_throttlekit.compat.testrunner import around_each_test
        from django_throttlekit.runtime import isolation, lifetime

        import_module("django_throttlekit.runtime.changes")  # it connects its receivers
        around_each_test(isolation.run_test)
        register(checks.check, "throttlekit")
        register(checks.check_deployment, "throttlekit", deploy=True)
        at_uvicorn_exit(lifetime.write_last)
        _install_guard()
        setting_changed.connect(_install_guard)
        if apps.is_installed("drf_spectacular"):
            from django_throttlekit.support import spectacular

            spectacular.install()


def _install_guard(setting: str = "AUTHENTICATION_BACKENDS", **kwargs: object) -> None:
    if setting == "AUTHENTICATION_BACKENDS":
        login_policies.take_guard_from_backends()
        if login_policies.is_guarded():
            from django_throttlekit.logins import receivers

            receivers.install()
