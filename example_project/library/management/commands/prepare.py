import secrets
from typing import Any

from django.contrib.auth.models import Group, User
from django.core.management.base import BaseCommand
from rest_framework.authtoken.models import Token


class Command(BaseCommand):
    help = "Makes an admin and a member on each plan, and prints their logins."

    def handle(self, *args: Any, **options: Any) -> None:
        password = secrets.token_urlsafe(9)
        self.stdout.write(f"Sign in at /admin/ as admin, with the password {password}")
        for name in "admin", "free", "pro":
            staff = {"is_staff": name == "admin", "is_superuser": name == "admin"}
            user, _ = User.objects.get_or_create(username=name, defaults=staff)
            user.set_password(password)
            user.save()
            if name != "admin":
                user.groups.add(Group.objects.get_or_create(name=name)[0])
                token, _ = Token.objects.get_or_create(user=user)
                self.stdout.write(f"The member {name} has that password too, and the token {token}")
