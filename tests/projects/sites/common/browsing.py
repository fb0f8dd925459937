"""What each `visits.py` browses with, and the record of what it saw."""

import itertools
import json
import re
from pathlib import Path

from django.contrib.auth.models import User
from django.core import mail
from django.test import Client

PASSWORD, NEW_PASSWORD = "correct horse 1", "battery staple 2"
seen = {"steps": []}
_addresses = (f"198.51.100.{number}" for number in itertools.count(1))


class Browser(Client):
    """A client at an address of its own."""

    def __init__(self):
        super().__init__(REMOTE_ADDR=next(_addresses))

    def step(self, name, expected, path, data=None, **options):
        """GET the path, or POST the data to it, and record the status and the redirect."""
        answer = self.get(path) if data is None else self.post(path, data, **options)
        assert answer.status_code == expected, (name, answer, answer.content[:2000])
        seen["steps"].append([name, answer.status_code, answer.get("Location")])
        return answer


def member(name):
    return User.objects.create_superuser(name, f"{name}@example.com", PASSWORD)


def mailed_link():
    return re.search(r"https?://[^/\s]+(/\S+)", mail.outbox[-1].body)[1]


def guess(name, count, send):
    seen[name] = [send().status_code for _ in range(count)]


def guess_passwords(log_in):
    """`log_in(browser, password)` tries a password at one account."""
    stranger = Browser()
    guess("passwords from one address", 7, lambda: log_in(stranger, "wrong"))
    guess("passwords from many addresses", 30, lambda: log_in(Browser(), "wrong"))


def flood_an_inbox(path, **options):
    email = member("flooded").email
    mail.outbox.clear()
    for _ in range(5):
        Browser().post(path, {"email": email}, **options)
    seen["mails"] = len(mail.outbox)


def save():
    Path("seen.json").write_text(json.dumps(seen))
