import io
import re

import PIL.Image
from browsing import (
    NEW_PASSWORD,
    PASSWORD,
    Browser,
    flood_an_inbox,
    guess,
    guess_passwords,
    mailed_link,
    member,
    save,
)
from django.core.files.uploadedfile import SimpleUploadedFile
from home.models import HomePage
from wagtail.models import PageViewRestriction

ada, home = Browser(), HomePage.objects.get()


def log_in(name, browser, password, expected=302):
    browser.step(name, expected, "/admin/login/", {"username": "ada", "password": password})


def account(old, new):
    return {
        "name_email-first_name": "Ada",
        "name_email-last_name": "Byron",
        "name_email-email": "ada@example.com",
        "theme-theme": "system",
        "theme-density": "default",
        "theme-contrast": "system",
        "password-old_password": old,
        "password-new_password1": new,
        "password-new_password2": new,
    }


def picture(number):
    file = io.BytesIO()
    PIL.Image.new("RGB", (16, 16), (number, 0, 0)).save(file, "PNG")
    return SimpleUploadedFile(f"{number}.png", file.getvalue())


member("ada")
ada.step("a stranger in the admin", 302, "/admin/")
log_in("login", ada, PASSWORD)
ada.step("the dashboard", 200, "/admin/")

for number in range(24):
    ada.step("an upload", 200, "/admin/images/multiple/add/", {"files[]": picture(number)})
for _ in range(15):
    library = ada.step("the image library", 200, "/admin/images/")
    thumbnails = re.findall(r'src="(/media/.*?)"', library.text)
    assert len(thumbnails) == 24
    for thumbnail in thumbnails:
        ada.step("a thumbnail", 200, thumbnail).close()

edit, page = f"/admin/pages/{home.pk}/edit/", {"title": "Welcome", "slug": "home"}
ada.step("the page editor", 200, edit)
for _ in range(120):  # a minute of typing
    ada.step("the live preview", 200, f"{edit}preview/", page)
ada.step("publishing", 302, edit, {**page, "action-publish": "yes"})
assert "Welcome" in Browser().step("the published page", 200, "/").text

ada.step("logout", 302, "/admin/logout/", {})
log_in("a forgotten password", ada, "wrong", 200)
ada.step("asking for a reset", 302, "/admin/password_reset/", {"email": "ada@example.com"})
form = ada.step("the mailed link", 302, mailed_link())["Location"]
ada.step("the reset", 302, form, {"new_password1": NEW_PASSWORD, "new_password2": NEW_PASSWORD})
log_in("login after the reset", ada, NEW_PASSWORD)
ada.step("a password change", 302, "/admin/account/", account(NEW_PASSWORD, PASSWORD))

guess_passwords(
    lambda browser, password: browser.post(
        "/admin/login/", {"username": "ada", "password": password}
    )
)
ada.step("logout", 302, "/admin/logout/", {})
log_in("the owner's login after a stranger's guesses", ada, PASSWORD)
guess("old passwords", 12, lambda: ada.post("/admin/account/", account("wrong", NEW_PASSWORD)))
flood_an_inbox("/admin/password_reset/")

private = PageViewRestriction.objects.create(
    page=home, restriction_type="password", password="open"
)
gate, reader = f"/_util/authenticate_with_password/{private.pk}/{home.pk}/", Browser()
reader.step("a private page's password", 302, gate, {"password": "open", "return_url": "/"})
guess(
    "passwords of a private page",
    12,
    lambda: reader.post(gate, {"password": "x", "return_url": "/"}),
)
save()
