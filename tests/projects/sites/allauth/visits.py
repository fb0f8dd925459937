import re

import pyotp
from browsing import (
    NEW_PASSWORD,
    PASSWORD,
    Browser,
    flood_an_inbox,
    guess_passwords,
    mailed_link,
    save,
    seen,
)

LOGIN, SECOND_FACTOR, OWN_PAGE = (
    "/accounts/login/",
    "/accounts/2fa/authenticate/",
    "/accounts/email/",
)


def sign_up(email):
    browser = Browser()
    browser.step("sign-up", 302, "/accounts/signup/", {"email": email, "password1": PASSWORD})
    browser.step("confirming the email", 302, mailed_link(), {})
    browser.step("a mistyped password", 200, LOGIN, {"login": email, "password": "wrong"})
    browser.step("login", 302, LOGIN, {"login": email, "password": PASSWORD})
    browser.step("a member's page", 200, OWN_PAGE)
    return browser


def add_second_factor(browser):
    browser.step("reauthentication", 302, "/accounts/reauthenticate/", {"password": PASSWORD})
    form = browser.step("the second factor's form", 200, "/accounts/2fa/totp/activate/")
    totp = pyotp.TOTP(re.search(r'value="([A-Z2-7]{32})"', form.text)[1])
    browser.step("adding it", 302, "/accounts/2fa/totp/activate/", {"code": totp.now()})
    browser.step("logout", 302, "/accounts/logout/", {})
    return totp


ada = sign_up("ada@example.com")
totp = add_second_factor(ada)
ada.step("asking for a reset", 302, "/accounts/password/reset/", {"email": "ada@example.com"})
form = ada.step("the mailed link", 302, mailed_link())["Location"]
ada.step("the reset", 302, form, {"password1": NEW_PASSWORD, "password2": NEW_PASSWORD})
ada.step("the first factor", 302, LOGIN, {"login": "ada@example.com", "password": NEW_PASSWORD})
ada.step("a member's page, too early", 302, OWN_PAGE)
ada.step("a mistyped code", 200, SECOND_FACTOR, {"code": "wrong"})
ada.step("the second factor", 302, SECOND_FACTOR, {"code": totp.now()})
change = {"oldpassword": NEW_PASSWORD, "password1": PASSWORD, "password2": PASSWORD}
ada.step("a password change", 302, "/accounts/password/change/", change)


def log_in_as_ben(browser, password):
    return browser.post(LOGIN, {"login": "ben@example.com", "password": password})


ben = sign_up("ben@example.com")
ben.step("adding an email", 302, OWN_PAGE, {"email": "benjamin@example.com", "action_add": ""})
ben.step("logout", 302, "/accounts/logout/", {})
guess_passwords(log_in_as_ben)
seen["owner"] = log_in_as_ben(ben, PASSWORD).status_code


def try_code(code):
    """Each try comes from a new address, after a new login with the right password."""
    thief = Browser()
    thief.post(LOGIN, {"login": "cy@example.com", "password": PASSWORD})
    return thief.post(SECOND_FACTOR, {"code": code})


totp = add_second_factor(sign_up("cy@example.com"))
seen["codes"] = {
    "checked": sum("Incorrect code" in try_code("wrong").text for _ in range(50)),
    "signed in": try_code(totp.now()).get("Location") == OWN_PAGE,
}
flood_an_inbox("/accounts/password/reset/")
save()
