"""Editing policies, judged by what requests then meet."""

from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import call_command
from django.test import Client
from django.utils.translation import gettext_lazy

from django_throttlekit import Plan, Policy, limiter, ratelimit
from django_throttlekit.core.rates import MINUTE
from django_throttlekit.logins.policies import GUARD
from django_throttlekit.models import Override, StoredPolicy
from django_throttlekit.policies.editing import failures, listing
from tests.project.views import ok
from tests.support import left, statuses
from tests.support.forms import ADMIN, Form, staff

pytestmark = pytest.mark.django_db
LIST = f"{ADMIN}storedpolicy/"
SITE = {
    "rate": "2/h",
    "paths": ["/ok/", "/async/", "/items/*"],
    "exclude": ["/async/"],
    "tiers": {"pro": "600/min"},
    "concurrency": 7,
}


@pytest.fixture(autouse=True)
def _site(configure):
    configure(site=SITE, TIER=lambda request: request.GET.get("tier"))


@pytest.fixture
def edit(admin_client):
    """edit("site") opens a policy, and edit() the blank form."""
    return lambda name="", client=admin_client: Form(client, f"{LIST}add/?name={name}")


def limit(path="/ok/"):
    return Client().get(path).get("X-RateLimit-Limit")


def stored(name="site"):
    return StoredPolicy.objects.get(name=name).row().options


def test_a_new_policy_is_saved_as_typed_explained_and_logged(edit, admin_client):
    typed = {
        "paths": "/signin/,\r\n /race/",
        "method": "get",
        "key": "user",
        "tiers": "Pro: 600/min; 9000/day\r\n\r\nstaff = Unlimited",
    }
    saved = edit().save(name="new", rate="5 per 15 Minutes", **typed)
    assert "At most 5 in any 15 minutes." in saved.said
    assert stored("new")["paths"] == ["/signin/", "/race/"]
    assert stored("new")["tiers"] == {"Pro": "600/min; 9000/day", "staff": None}
    assert "Nothing was changed" in edit("new").save().said
    assert (left(admin_client.get("/signin/")), LogEntry.objects.get().object_repr) == (4, "new")


def test_adding_a_tier_and_an_exclusion_keeps_the_others_and_stores_only_those_fields(edit):
    form = edit("site")
    saved = form.save(
        tiers=form.values["tiers"] + "\r\nteam: 100/min",
        exclude=form.values["exclude"] + "\r\n/items/1/",
    )
    assert "Exclude: added /items/1/. Tiers: added team: 100/min." in saved.said
    assert "Tiers: added team" in LogEntry.objects.get().get_change_message()
    assert stored().keys() == {"tiers", "exclude"}
    paths = "/ok/?tier=pro", "/ok/?tier=team", "/async/", "/items/1/", "/items/2/"
    assert [limit(path) for path in paths] == ["600", "100", None, None, "2"]


def test_a_value_can_be_removed_and_put_back(edit, client):
    said = edit("site").save(tiers="", exclude=" , ", concurrency="").said
    assert "Tiers: removed pro: 600/min. Concurrency: removed 7." in said
    assert (limit("/ok/?tier=pro"), limit("/async/")) == ("2", "2")
    assert "concurrent" not in client.get("/ok/")["RateLimit-Policy"]
    assert edit("site").values["tiers"] == ""
    edit("site").save(tiers="PRO: 600 per minute", exclude="/async/", concurrency="7")
    assert (stored(), limit("/ok/?tier=pro")) == ({}, "600")


def test_a_rate_is_lifted_only_by_saying_so(configure, edit):
    configure(site={"rate": "2/h", "paths": "/ok/"})
    assert "unlimited" in edit("site").save(rate="").errors["rate"]
    assert "No limit." in edit("site").save(rate="Unlimited").said
    assert (limit(), edit("site").values["rate"]) == (None, "unlimited")


def test_fields_that_were_left_alone_follow_settings(configure, edit):
    edit("site").save(rate="9/h")
    configure(site={**SITE, "paths": "/signin/"})
    assert (limit("/signin/"), limit()) == ("9", None)
    form = edit("site").page.context["adminform"].form
    assert ">admin<" in form["rate"].help_text
    assert "Without this change: 2/h" in form["rate"].help_text
    assert ">settings<" in form["paths"].help_text


@pytest.mark.parametrize(
    "options",
    [
        SITE,
        {"rate": (5, 60), "penalty": timedelta(hours=1), "method": ratelimit.ALL, "cost": 0},
        {"rate": ["5/s", "9/month"], "notify_at": [0.8, 1], "penalty": ["1min", 3600]},
        {"rate": None, "tiers": {"a:b": (5, 60), "free": None}, "paths": ["/a b/", "/c,d/"]},
        {"rate": "5/s", "algorithm": "GCRA", "burst": 9, "dry_run": 1, "on_store_error": "Deny"},
        {"rate": "5/s\n9/h", "key": ("ip/24", "header:X-A"), "count_if": {401, "5xx"}},
        {"rate": "5/s", "ban": timedelta(1), "max_wait": 1, "headers": False, "message": "a\nb"},
        {"max_wait": "200ms", "message": gettext_lazy("Come back soon.")},
        {"rate": lambda request: "1/s", "key": ["ip", ok], "cost": "tests.project.views.ok"},
    ],
)
def test_saving_what_the_form_shows_changes_and_logs_nothing(configure, edit, options):
    configure(site=options)
    form = edit("site")
    assert "Nothing was changed" in form.save().said
    respelled = {name: f"{form.values.get(name, '')}\n," for name in ("tiers", "paths", "method")}
    respelled["tiers"] = respelled["tiers"].replace(": ", " = ").removesuffix(",")
    assert "Nothing was changed" in form.save(**respelled, _continue="1").said
    assert not (StoredPolicy.objects.exists() or LogEntry.objects.exists())


def test_a_row_from_the_first_release_still_replaces_whole_fields_and_is_left_as_it_is(edit):
    old = {"rate": "2/h", "tiers": {"team": "9/h"}, "penalty": "none"}
    StoredPolicy.objects.create(name="site", exclude=[], **old)
    assert (limit("/ok/?tier=pro"), limit("/ok/?tier=team"), limit("/async/")) == ("2", "9", None)
    edit("site").save(cost="2")
    assert stored() == {**old, "cost": 2}


def test_penalties_and_thresholds_can_be_edited_and_those_serving_follow(edit, client, clock):
    edit("site").save(rate="1/min, 9/month", penalty="1h, 1day", notify_at="80 %, 100%")
    assert (stored()["notify_at"], edit("site").values["notify_at"]) == ([0.8, 1], "80%, 100%")
    client.get("/ok/")
    assert client.get("/ok/")["Retry-After"] == "3600"
    edit("site").save(penalty="5min, 1day")
    assert client.get("/ok/")["Retry-After"] == "300"


def test_changing_the_algorithm_drops_its_burst_and_says_that_counts_start_again(configure, edit):
    configure(site={**SITE, "algorithm": "token_bucket", "burst": 5})
    said = edit("site").save(algorithm="fixed_window").said
    assert ("Burst: removed 5." in said, "afresh" in said, limit()) == (True, True, "2")
    assert "afresh" not in edit("site").save(rate="3/h").said


def by_plan(subject):
    return Plan("4/h")


@pytest.mark.parametrize("options", [{"rate": lambda request: "4/h"}, {"plan": by_plan}])
def test_a_function_is_shown_and_cannot_be_replaced(configure, edit, options):
    configure(site={**options, "paths": "/ok/"})
    form = edit("site")
    assert "rate" in form.locked
    assert "<lambda>()" in form.locked["rate"] or "by_plan()" in form.page.text
    form.save(rate="9/h", cost="2")
    assert (stored(), limit()) == ({"cost": 2}, "4")
    StoredPolicy.objects.all().delete()
    StoredPolicy.objects.create(name="spare", rate="9/h")
    assert "replace its rate" in edit("spare").save(name="site").errors["name"]


def test_several_declarations_keep_their_differences_until_a_field_is_filled(mount, edit):
    mount(
        a=ratelimit("3/h", group="twice-declared", method="GET")(ok),
        b=ratelimit("4/day", group="twice-declared", method="GET", algorithm="fixed_window")(ok),
    )
    form = edit("twice-declared")
    assert [form.values[name] for name in ("rate", "algorithm", "method")] == ["", "", "GET"]
    form.save(cost="2")
    assert (stored("twice-declared"), limit("/a/"), limit("/b/")) == ({"cost": 2}, "3", "4")
    edit("twice-declared").save(rate="8/h")
    assert (limit("/a/"), limit("/b/")) == ("8", "8")
    edit("twice-declared").save(rate="")
    assert (limit("/a/"), limit("/b/")) == ("3", "4")


def test_the_login_guards_policies_are_listed_and_edited(settings, configure, edit, admin_client):
    settings.AUTHENTICATION_BACKENDS = [GUARD, *settings.AUTHENTICATION_BACKENDS]
    configure()
    listed = {entry["name"]: entry for entry in admin_client.get(LIST).context["policies"]}
    entry = listed["login:client"]
    assert (entry["state"], entry["notes"]) == ("enforced", [])
    assert entry["options"]["rate"] == ("5/15min", "default")
    form = edit("login:client")
    assert {"key", "count_if", "paths"} <= form.locked.keys()
    form.save(rate="1/h")
    wrong = {"username": "ada", "password": "wrong"}
    assert statuses(Client(), "/signin/", 2, "post", data=wrong) == [200, 429]


@pytest.mark.parametrize("has_row", [False, True])
def test_the_second_of_two_operators_is_told_and_undoes_nothing(edit, has_row):
    if has_row:
        StoredPolicy.objects.create(name="site", cost=1)
    first, second = edit("site"), edit("site")
    first.save(rate="9/h")
    again = second.save(tiers="pro: 7/h")
    assert "Rate: changed from 2/h to 9/h." in again.errors["__all__"]
    assert (limit(), limit("/ok/?tier=pro")) == ("9", "600")
    assert "Saved" in again.save().said
    assert (limit(), limit("/ok/?tier=pro")) == ("9", "7")


def test_a_stale_form_does_not_switch_a_policy_back_on(edit):
    form = edit("site")
    StoredPolicy.objects.create(name="site", enabled=False)
    again = form.save(rate="9/h")
    assert "switched off" in again.errors["__all__"]
    again.save()
    assert (stored(), limit()) == ({"rate": "9/h"}, None)


@pytest.mark.parametrize("name", ["site", ""])
def test_a_double_click_saves_once_and_back_saves_again(edit, name):
    form = edit(name)
    typed = {"name": name or "new", "paths": "/signin/"}
    form.save(**typed, rate="5/h")
    assert "Nothing was changed" in form.save(**typed, rate="5/h").said
    assert LogEntry.objects.count() == 1
    form.save(**typed, rate="2/h")
    assert (limit("/signin/"), StoredPolicy.objects.count()) == ("2", 1)


def test_the_blank_form_replaces_nothing_that_it_did_not_show(edit):
    edit().save(name="api", rate="5/s")
    assert "already exists" in edit().save(name="api", rate="6/s").errors["name"]
    assert "named api" in edit().save(name="API", rate="5/s").errors["name"]
    for typed in {"tiers": "team: 1/h"}, {"rate": "9/h", "dry_run": "true"}, {"enabled": ""}:
        assert "named site. Open it" in edit().save(name="site", **typed).errors["name"]
    assert (limit(), limit("/ok/?tier=pro")) == ("2", "600")


def test_overrides_follow_a_rename(edit):
    StoredPolicy.objects.create(name="old", rate="1/h", paths=["/signin/"])
    Override.objects.create(action="rate", subject="ip:127.0.0.1", policy="old", rate="8/h")
    assert "1 override follows it" in edit("old").save(name="new").said
    assert (limit("/signin/"), Override.objects.get().policy) == ("8", "new")


def test_a_rename_reaches_a_declared_policy_only_with_the_permission_to_add(edit):
    StoredPolicy.objects.create(name="spare", rate="1/h", enabled=False)
    refused = edit("spare", staff("change_storedpolicy", "view_storedpolicy")).save(name="site")
    assert ("permission to add" in refused.errors["name"], limit()) == (True, "2")
    edit("spare").save(name="site")
    assert limit() is None
    assert "cannot change here" in edit("site").save(name="spare").errors["name"]


def test_a_policy_that_a_view_names_keeps_its_name(mount, edit):
    StoredPolicy.objects.create(name="named", rate="1/h")
    mount(a=ratelimit(policy="named")(ok))
    assert "must keep it" in edit("named").save(name="other").errors["name"]


def test_reverting_is_named_so_and_says_what_comes_back(edit, admin_client):
    edit("site").save(rate="9/h")
    page = edit("site").page.text
    assert ("Revert to settings" in page, "deletelink" in page) == (True, False)
    asking = Form(admin_client, f"{LIST}{StoredPolicy.objects.get().pk}/delete/")
    assert "Rate: changed from 9/h to 2/h." in asking.page.text
    assert "&rsaquo; Revert to settings" in asking.page.text
    said = asking.save().said
    assert ("Reverted site" in said, "deleted" in said, limit()) == (True, False, "2")


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"rate": "1,00/day"}, "1000/day"),
        ({"rate": "os.system"}, "cannot name code"),
        ({"key": "ip, os.system"}, "cannot name code"),
        ({"count_if": "os.system"}, "4xx"),
        ({"key": "203.0.113.9"}, "add an override"),
        ({"key": "ip:2001:db8::/32"}, "add an override"),
        ({"key": "ip user"}, '"ip, user"'),
        ({"key": "post:email ip"}, '"post:email, ip"'),
        ({"key": "post: email and ip/24"}, '"post:email, ip/24"'),
        ({"key": "ip+user"}, '"ip, user"'),
        ({"key": "ip / user"}, '"ip, user"'),
        ({"key": "IP address"}, "Did you mean 'ip'?"),
        ({"key": "header X-Api-Key"}, "Did you mean 'header:X-Api-Key'?"),
        ({"rate": "no limit"}, 'write "unlimited"'),
        ({"tiers": "staff: no limit"}, 'write "unlimited"'),
        ({"paths": "example.com/x/"}, "Write '/x/'"),
        ({"paths": "https://example.com"}, "Write '/*'"),
        ({"exclude": "localhost:8000/x/*"}, "Write '/x/*'"),
        ({"ban": "1h 1day"}, "one duration"),
        ({"ban": "1day", "key": "post:email"}, "policy of its own"),
        ({"max_wait": "200"}, "200ms"),
        ({"burst": "3"}, "token_bucket"),
        ({"tiers": "pro"}, "pro: 600/min"),
        ({"tiers": "pro: 600/min team: 9/min"}, "line of its own"),
        ({"tiers": "staff: unlimited, team: 9/min"}, "line of its own"),
        ({"tiers": "pro: 1/s\npro: 2/s"}, "twice"),
        ({"views": "itme"}, "Did you mean 'item'"),
        ({"exclude": "healthz"}, "'/healthz'"),
        ({"paths": "/ok/?a=1"}, "query"),
        ({"notify_at": "80%"}, "quota"),
        ({"name": "a\tb"}, "printable"),
        ({"rate": "", "dry_run": "true"}, "needs a rate"),
        ({"rate": "", "paths": "/x"}, "Give a rate"),
    ],
)
def test_a_wrong_policy_is_refused_with_the_right_fix(edit, fields, error):
    errors = edit().save(**{"name": "new", "rate": "5/s", **fields}).errors
    assert (error in errors.get(next(iter(fields)), ""), len(errors)) == (True, 1)
    assert not StoredPolicy.objects.exists()


@pytest.mark.parametrize("name", ["site", ""])
def test_all_errors_are_shown_at_once(edit, name):
    wrong = {"rate": "lots", "key": "ip user", "views": "nowhere", "burst": "3", "buckets": "4"}
    assert edit(name).save(**wrong).errors.keys() - {"name"} == wrong.keys()


def test_an_invalid_row_can_be_opened_switched_off_or_corrected(edit):
    StoredPolicy.objects.create(name="site", rate="lots", tiers=[[]], paths={"a": 1}, removed=7)
    assert edit("site").save().errors.keys() == {"rate", "tiers", "paths"}
    assert "switched off" in edit("site").save(enabled="").said
    edit("site").save(enabled="on", rate="9/h", tiers="", paths="/ok/")
    assert limit() == "9"


@pytest.mark.parametrize(
    ("fields", "state", "note", "applies"),
    [
        ({"paths": "/singin/"}, "idle", "Did you mean /signin/?", False),
        ({"paths": "/*", "exclude": "/*"}, "idle", "is excluded", False),
        ({"views": "signin", "exclude": "/sign*"}, "idle", "is excluded", False),
        ({"paths": "/admin/ /signin"}, "enforced", "write /admin/*", True),
        ({"paths": "/signin/", "exclude": "/helthz"}, "enforced", "matches /helthz", True),
        ({"paths": "/signin/", "dry_run": "true"}, "dry_run", "refuses nobody", False),
        ({"paths": "/signin/", "enabled": ""}, "off", "limits nothing", False),
        ({"paths": "/signin/", "cost": "2"}, "enforced", "no request fits", True),
        ({"paths": "/signin/", "max_wait": "1s"}, "enforced", "sheds nothing", True),
        ({}, "enforced", "only where code names it", False),
    ],
)
def test_the_message_the_list_and_the_form_say_what_will_happen(
    edit, client, fields, state, note, applies
):
    saved = edit().save(name="new", rate="1/h", **fields)
    [entry] = [entry for entry in saved.page.context["policies"] if entry["name"] == "new"]
    assert (entry["state"], note in " ".join(entry["notes"])) == (state, True)
    assert note in saved.said
    assert note in edit("new").page.text
    assert (429 in statuses(client, "/signin/", 2)) == applies


@pytest.mark.parametrize("path", ["/items/42/", "/items/4*", "/o?", "*", "/admin/auth/user/7/*"])
def test_a_path_that_some_url_has_is_not_flagged(edit, path):
    assert "No URL" not in edit().save(name="new", rate="999/h", paths=path).said


def test_excluding_one_object_is_not_taken_for_excluding_all(edit):
    assert "excluded" not in edit("site").save(exclude="/items/1/").said


def test_one_list_shows_every_policy_its_sources_and_what_traffic_says(
    configure, mount, edit, admin_client, client
):
    configure(site=SITE, keyed={"rate": "9/h", "paths": "/async/", "key": "header:X-Key"})
    mount(a=ratelimit("5/min", group="<b>contact</b>")(ok))
    edit("site").save(rate="100/min", concurrency="")
    edit("<b>contact</b>").save(enabled="")
    client.get("/async/")
    response = admin_client.get(LIST)
    listed = {entry["name"]: entry for entry in response.context["policies"]}
    options = listed["site"]["options"]
    assert (options["rate"], options["exclude"], options["concurrency"]) == (
        ("100/min", "admin"),
        ("/async/", "settings"),
        ("removed", "admin"),
    )
    assert [listed["<b>contact</b>"][key] for key in ("state", "source")] == ["off", "code"]
    assert "<b>contact" not in response.text
    assert "matched no request" in listed["site"]["flags"][0]
    assert "key never arrives" in response.text


def test_a_policy_from_code_is_changed_too(edit):
    task = Policy("a task", "0/h")
    edit("a task").save(rate="1/h")
    assert [limiter.hit(task, "a").allowed for _ in range(2)] == [True, False]
    assert "Revert to code" in edit("a task").page.text


def test_a_viewer_sees_the_values():
    row = StoredPolicy.objects.create(name="site", rate="7/s")
    page = staff("view_storedpolicy").get(f"{LIST}{row.pk}/change/").text
    assert ("7/s" in page, "pro: 600/min" in page, "Revert" in page) == (True, True, False)


@pytest.mark.parametrize("rest", [{"count_if": "401", "tiers": ""}, {}])
def test_a_policy_that_is_left_with_no_rate_says_so(edit, rest):
    assert "No limit" in edit("site").save(rate="unlimited", concurrency="", **rest).said
    assert limit() is None


@pytest.fixture
def revert(admin_client):
    def run(name="site"):
        return Form(admin_client, f"{LIST}{StoredPolicy.objects.get(name=name).pk}/delete/").save()

    return run


@pytest.fixture
def listed(admin_client):
    return lambda name: {e["name"]: e for e in admin_client.get(LIST).context["policies"]}[name]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("15min 1h 1day", "each time: 15min, 1h, 1day."),
        ("1 min 5 min", "each time: 1min, 5min."),
        ("60 300", "each time: 1min, 5min."),
        ("5min 1h 30min, 1day", "each time: 5min, 90min, 1day."),
        ("1h 30min", "the next 90 minutes."),
    ],
)
def test_spaces_part_a_penaltys_steps_unless_the_unit_gets_smaller(edit, typed, words):
    assert words in edit("site").save(penalty=typed).said
    assert words in " ".join(listing.policy_words(Policy("p", "1/h", penalty=typed)))


def test_a_fields_name_may_hold_a_space(edit):
    edit("site").save(key="post:first name, ip")
    assert stored()["key"] == ["post:first name", "ip"]


def test_shedding_bans_headers_and_a_message_are_edited_and_worded(edit, client, capsys):
    typed = {"max_wait": "200 ms", "ban": "24h", "headers": "false", "message": "<b>Slow</b>, ok"}
    saved = edit("site").save(**typed)
    call_command("throttlekit", "policies")
    for text in saved.said, capsys.readouterr().out:
        assert "has waited more than 200ms for a worker." in text
        assert "blocked everywhere for 1day. The RateLimit headers leave it out." in text
        assert "is told: “<b>Slow</b>, ok”" in text
    assert "<b>Slow" not in saved.page.text
    assert {name: edit("site").values[name] for name in typed} == typed
    assert (limit(), limit(), "Slow" in client.get("/ok/").text) == (None, None, True)


def test_a_policy_that_only_sheds_is_not_called_unlimited(edit):
    assert "No limit" not in edit().save(name="crowd", max_wait="1s", paths="/*").said


def test_a_ban_on_a_quota_is_flagged(edit):
    assert "bans nobody" in edit().save(name="new", rate="9/month", ban="1h").said
    assert "bans nobody" not in edit("new").save(rate="9/month, 5/min").said


@pytest.mark.parametrize("field", ["tiers", "paths"])
def test_the_lines_of_two_operators_are_merged(edit, field):
    theirs, ours = ("team: 5/h", "free: 1/h") if field == "tiers" else ("/signin/", "/race/")
    first, second = edit("site"), edit("site")
    _removed, *kept = first.values[field].splitlines()
    first.save(**{field: f"{first.values[field]}\n{theirs}"})
    again = second.save(**{field: "\n".join([*kept, ours])})
    assert "has those changes and yours" in again.errors["__all__"]
    again.save()
    assert edit("site").values[field].splitlines() == [*kept, theirs, ours]


def test_two_operators_who_change_one_value_are_told_whose_is_kept(edit):
    first, second = edit("site"), edit("site")
    first.save(rate="9/h", tiers="pro: 9/h")
    again = second.save(rate="5/h", tiers="pro: 5/h")
    assert "your value, which will replace theirs" in again.errors["__all__"]
    assert "is there twice" in again.errors["tiers"]


def test_a_save_after_a_revert_is_held_back_and_keeps_what_was_typed(edit, revert):
    edit("site").save(rate="9/h")
    form = edit("site")
    revert()
    again = form.save(cost="2")
    assert "Rate: changed from 9/h to 2/h." in again.errors["__all__"]
    assert not StoredPolicy.objects.exists()
    again.save()
    assert stored() == {"cost": 2}


def test_a_save_after_a_deletion_is_held_back_and_can_add_the_policy_anew(edit, revert):
    edit().save(name="new", rate="9/h", paths="/signin/")
    form = edit("new")
    revert("new")
    again = form.save(cost="2")
    assert ("was deleted" in again.errors["__all__"], limit("/signin/")) == (True, None)
    again.save()
    assert stored("new") == {"rate": "9/h", "paths": ["/signin/"], "cost": 2}


def test_the_history_outlives_a_revert(edit, revert, admin_client):
    edit("site").save(rate="9/h")
    revert()
    told = "Rate: changed from 2/h to 9/h.", "Reverted site. Rate: changed from 9/h to 2/h."
    assert all(sentence in edit("site").page.text for sentence in told)
    edit("site").save(cost="2")
    page = admin_client.get(f"{LIST}{StoredPolicy.objects.get().pk}/history/").text
    assert all(sentence in page for sentence in (*told, "Cost: added 2."))


@pytest.mark.parametrize(
    ("meanwhile", "left"), [("revert", 0), ("off", 0), ("none", 0), ("1min", 0), ("5min", 180)]
)
def test_a_sentence_does_not_come_back_for_a_client_that_stayed_away(
    edit, revert, client, clock, meanwhile, left
):
    harsh = {"rate": "1/min", "penalty": "1h", "enabled": "on"}
    edit("site").save(**harsh)
    assert statuses(client, "/ok/", 2) == [200, 429]
    clock.ms += 2 * MINUTE
    if meanwhile == "revert":
        revert()
    else:
        edit("site").save(**{"enabled": ""} if meanwhile == "off" else {"penalty": meanwhile})
    edit("site").save(**harsh)
    assert int(client.get("/ok/").get("Retry-After", 0)) == left


def test_a_revert_to_a_longer_penalty_lengthens_no_sentence(configure, edit, revert, client):
    configure(site={"rate": "1/min", "penalty": "1h", "paths": "/ok/"})
    statuses(client, "/ok/", 2)
    edit("site").save(penalty="5min")
    revert()
    assert client.get("/ok/")["Retry-After"] == "300"


@pytest.mark.parametrize("key", ["ip", "user"])
def test_a_plan_that_an_edit_breaks_is_reported_until_it_is_mended(
    configure, edit, listed, admin_client, key
):
    site = {"plan": lambda value: Plan("600/min"), "key": key, "paths": "/ok/"}
    configure(site=site)
    edit("site").save(algorithm="calendar")
    assert admin_client.get("/ok/").status_code == 503
    configure(site=site)  # as another worker
    entry = listed("site")
    assert entry["state"] == "failing"
    assert "Its plan fails." in entry["notes"][0]
    assert "For 600/min, use fixed_window. Those requests get a 503." in entry["notes"][0]
    assert failures.warnings() == [f"The policy site is failing. {entry['notes'][0]}"]
    assert "The policy site is failing." in admin_client.get(LIST).text
    edit("site").save(algorithm="sliding_window")
    assert (listed("site")["state"], failures.warnings()) == ("enforced", [])


def broken(request):
    raise KeyError("a secret key")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rate": broken}, "its rate fails. It raised KeyError."),
        ({"rate": lambda request: "lots"}, "'lots' is not a rate"),
        ({"plan": broken, "key": "header:X-Key"}, "Its plan fails. It raised KeyError."),
        ({"tiers": {"pro": "9/h"}}, "Those requests get a 503."),
        ({"tiers": {"pro": "9/h"}, "rate": "1/h"}, "Those requests get the base rate."),
    ],
)
def test_any_callable_that_fails_to_give_rates_is_reported_for_a_while(
    configure, listed, client, clock, options, words
):
    configure(site={**options, "paths": "/ok/"}, TIER=broken)
    client.get("/ok/")
    note = listed("site")["notes"][0]
    assert (words in note, "secret" in note) == (True, False)
    clock.ms += failures.LATELY
    assert listed("site")["state"] == "enforced"


def test_the_history_includes_commands(edit, admin_client):
    for command in "disable", "enable":
        call_command("throttlekit", command, "site")
    told = "Switched off from a shell.", "Switched on from a shell."
    assert all(sentence in edit("site").page.text for sentence in told)
    edit("site").save(cost="2")
    page = admin_client.get(f"{LIST}{StoredPolicy.objects.get().pk}/history/").text
    assert page.index(told[0]) < page.index(told[1]) < page.index("Cost: added 2.")
