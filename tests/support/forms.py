"""The admin's forms, posted as a browser would post them."""

from html.parser import HTMLParser

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Permission
from django.test import Client

ADMIN = "/admin/django_throttlekit/"


class Form(HTMLParser):
    """The form on a page. `values` has what a browser would send, and `locked` the rest."""

    def __init__(self, client, url, page=None):
        super().__init__()
        self.page = page or client.get(url, follow=True)
        self.client, self.url = client, (self.page.redirect_chain or [[url]])[-1][0]
        self.values, self.locked, self._open = {}, {}, None
        self.feed(self.page.text)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        held = self.locked if "disabled" in attrs else self.values
        if tag in ("textarea", "select"):
            self._open = tag, held, attrs["name"]
        elif tag == "option" and self._open:
            _, held, name = self._open
            if "selected" in attrs or name not in held:
                held[name] = attrs["value"]
        elif tag == "input" and attrs.get("type") == "checkbox":
            held[attrs.get("name")] = "on" if "checked" in attrs else ""
        elif tag == "input" and attrs.get("type") != "submit" and "name" in attrs:
            held[attrs["name"]] = attrs.get("value", "")

    def handle_data(self, data):
        if self._open and self._open[0] == "textarea":
            _, held, name = self._open
            held[name] = data.removeprefix("\n").replace("\n", "\r\n")

    def handle_endtag(self, tag):
        if tag in ("textarea", "select"):
            self._open = None

    def save(self, **typed):
        """Gives the page that follows, whose form can be saved in turn."""
        page = self.client.post(self.url, {**self.values, **typed}, follow=True)
        assert page.status_code == 200
        return Form(self.client, self.url, page)

    @property
    def errors(self):
        if "adminform" not in self.page.context:
            return {}
        return {name: " ".join(e) for name, e in self.page.context["adminform"].form.errors.items()}

    @property
    def said(self):
        assert not self.errors
        return " ".join(map(str, self.page.context["messages"]))


def staff(*permissions):
    """A client that is signed in with just these permissions."""
    users = get_user_model().objects
    user = users.create(username=f"staff{users.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client()
    client.force_login(user)
    return client


def by_the_minute(subject):
    """A plan for the settings of a live site to name."""
    return "600/min"
