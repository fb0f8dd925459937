import pyotp
from browsing import (
    NEW_PASSWORD,
    PASSWORD,
    Browser,
    flood_an_inbox,
    guess,
    guess_passwords,
    mailed_link,
    save,
    seen,
)

LOGIN, VERIFY, CHANGE = "/auth/login/", "/auth/mfa/verify/", "/auth/password/change/"


class App(Browser):
    """Sends JSON, and the last token that it was given."""

    def post(self, path, data):
        answer = super().post(path, data, content_type="application/json")
        if answer.status_code == 200 and "key" in answer.json():
            self.defaults["HTTP_AUTHORIZATION"] = f"Token {answer.json()['key']}"
        return answer


def twice(field, password):
    return {f"{field}1": password, f"{field}2": password}


def sign_up(name):
    app, account = App(), {"username": name, "email": f"{name}@example.com"}
    app.step("sign-up", 201, "/auth/registration/", account | twice("password", PASSWORD))
    app.step("a mistyped password", 400, LOGIN, {"username": name, "password": "wrong"})
    app.step("login", 200, LOGIN, {"username": name, "password": PASSWORD})
    app.step("the user's details", 200, "/auth/user/")
    return app


def add_second_factor(app):
    offer = app.step("a second factor's secret", 200, "/auth/mfa/totp/activate/").json()
    totp = pyotp.TOTP(offer["secret"])
    proof = {"activation_token": offer["activation_token"], "code": totp.now()}
    app.step("adding it", 200, "/auth/mfa/totp/activate/", proof)
    return totp


totp, ada = add_second_factor(sign_up("ada")), App()
ada.step("asking for a reset", 200, "/auth/password/reset/", {"email": "ada@example.com"})
_, uid, token = mailed_link().strip("/").split("/")
reset = {"uid": uid, "token": token, **twice("new_password", NEW_PASSWORD)}
ada.step("the reset", 200, "/auth/password/reset/confirm/", reset)
half = ada.step(
    "the first factor", 200, LOGIN, {"username": "ada", "password": NEW_PASSWORD}
).json()
ada.step("the user's details, too early", 401, "/auth/user/")
ada.step("a bad token", 400, VERIFY, {"ephemeral_token": "1:bad", "code": totp.now()})
ada.step("a mistyped code", 400, VERIFY, {**half, "code": "wrong"})
ada.step("the second factor", 200, VERIFY, {**half, "code": totp.now()})
ada.step("a page that reads the session", 302, "/admin/")
assert ada.patch("/auth/user/", {"first_name": "Ada"}, "application/json").status_code == 200
assert ada.step("the edited details", 200, "/auth/user/").json()["first_name"] == "Ada"
ada.step(
    "a password change",
    200,
    CHANGE,
    {"old_password": NEW_PASSWORD, **twice("new_password", PASSWORD)},
)
ada.step("logout", 200, "/auth/logout/", {})

ben = sign_up("ben")
guess_passwords(
    lambda browser, password: browser.post(LOGIN, {"username": "ben", "password": password})
)
ben.step(
    "the owner's login after a stranger's guesses",
    200,
    LOGIN,
    {"username": "ben", "password": PASSWORD},
)
wrong = {"old_password": "wrong", **twice("new_password", NEW_PASSWORD)}
guess("old passwords", 12, lambda: ben.post(CHANGE, wrong))


def try_code(code):
    """Each try comes from a new address, after a new login with the right password."""
    thief = App()
    half = thief.post(LOGIN, {"username": "cy", "password": PASSWORD}).json()
    return thief.post(VERIFY, {**half, "code": code})


cy = sign_up("cy")
totp = add_second_factor(cy)
guess("codes", 50, lambda: try_code("wrong"))
seen["right code"] = try_code(totp.now()).status_code
guess("codes to deactivate", 12, lambda: cy.post("/auth/mfa/totp/deactivate/", {"code": "wrong"}))
flood_an_inbox("/auth/password/reset/", content_type="application/json")
save()
