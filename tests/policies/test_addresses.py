import pytest

from django_throttlekit.models import Override
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import targets
from tests.support import statuses

NETWORKS = ["10.0.0.0/8", "2001:db8:ffff::/48"]


def client_of(peer, forwarded=None, **meta):
    if forwarded is not None:
        meta["HTTP_X_FORWARDED_FOR"] = forwarded
    return current_runtime().addressing.client({"REMOTE_ADDR": peer, **meta})


@pytest.mark.parametrize("proxies", [1, NETWORKS, " 10.0.0.0/8, ::1"])
@pytest.mark.parametrize(
    ("forwarded", "subject"),
    [
        ("203.0.113.7:50001", "ip:203.0.113.7"),
        ("203.0.113.7:50002", "ip:203.0.113.7"),
        ("[2001:db8::7]:50003", "ip:2001:db8::/64"),
        ("::ffff:203.0.113.7", "ip:203.0.113.7"),
        ('for="[2001:DB8::7]:1";proto=https', "ip:2001:db8::/64"),
        ("198.51.100.1, 203.0.113.7", "ip:203.0.113.7"),
        ("127.0.0.1,10.0.0.9 , 203.0.113.7 ", "ip:203.0.113.7"),
        ("x" * 8000 + ", 203.0.113.7", "ip:203.0.113.7"),
        ("unknown", "ip:10.0.0.1"),
        ("198.51.100.1, unknown", "ip:10.0.0.1"),
        ("\0[:%," * 1600, "ip:10.0.0.1"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_the_client_is_read_from_the_right_of_a_trusted_header(
    configure, proxies, forwarded, subject
):
    configure(TRUSTED_PROXIES=proxies, EXEMPT=["127.0.0.1", "10.0.0.0/8"])
    client = client_of("10.0.0.1", forwarded)
    assert (client.subject, client.exempt) == (subject, False)


@pytest.mark.parametrize("proxies", [2, NETWORKS])
def test_several_proxies_are_passed_over(configure, proxies):
    configure(TRUSTED_PROXIES=proxies)
    assert client_of("10.0.0.1", "192.0.2.1, 203.0.113.7, 10.0.0.2").text == "203.0.113.7"


@pytest.mark.parametrize("proxies", [0, NETWORKS])
def test_a_header_from_an_untrusted_peer_is_ignored(configure, caplog, proxies):
    configure(TRUSTED_PROXIES=proxies, EXEMPT=["192.0.2.1"])
    client = client_of("203.0.113.7", "192.0.2.1")
    assert (client.subject, client.exempt, caplog.text) == ("ip:203.0.113.7", False, "")


def test_another_header_can_be_named(configure):
    configure(TRUSTED_PROXIES=NETWORKS, CLIENT_IP_HEADER="cf-connecting-ip")
    assert (
        client_of("10.0.0.1", "192.0.2.1", HTTP_CF_CONNECTING_IP="203.0.113.7").text
        == "203.0.113.7"
    )
    assert client_of("192.0.2.9", HTTP_CF_CONNECTING_IP="203.0.113.7").text == "192.0.2.9"


@pytest.mark.parametrize("proxies", [1, NETWORKS])
def test_a_unix_socket_gives_the_forwarded_address_if_a_proxy_is_trusted(configure, proxies):
    configure(TRUSTED_PROXIES=proxies)
    assert client_of("", "203.0.113.7").subject == "ip:203.0.113.7"


@pytest.mark.parametrize("peer", ["127.0.0.1", "172.17.0.1"])
def test_an_untrusted_local_proxy_is_logged_once_and_is_never_exempt(configure, caplog, peer):
    configure(EXEMPT=["127.0.0.1", "172.16.0.0/12"])
    assert not any(client_of(peer, f"203.0.113.{n}").exempt for n in range(3))
    assert ["TRUSTED_PROXIES" in record.getMessage() for record in caplog.records] == [True]


def test_an_exempt_address_is_never_limited(configure, client):
    configure(site={"rate": "1/h", "paths": "/*"}, EXEMPT=["127.0.0.0/8"])
    assert statuses(client, "/ok/", 2) == [200, 200]
    assert statuses(client, "/ok/", 2, REMOTE_ADDR="192.0.2.1") == [200, 429]


@pytest.mark.parametrize(("prefix", "expected"), [(64, [200, 200, 429]), (128, [200] * 3)])
def test_an_ipv6_network_is_one_client(configure, client, prefix, expected):
    configure(site={"rate": "2/h", "paths": "/*"}, IPV6_PREFIX=prefix)
    assert [
        client.get("/ok/", REMOTE_ADDR=f"2001:db8:a:b:{n}::1").status_code for n in range(3)
    ] == expected


SIGNS = [
    ("SECURE_PROXY_SSL_HEADER", ("HTTP_X_FORWARDED_PROTO", "https")),
    ("USE_X_FORWARDED_HOST", True),
]
COUNTS = [
    ("REST_FRAMEWORK", {"NUM_PROXIES": 2}),
    ("NINJA_NUM_PROXIES", 2),
    ("ALLAUTH_TRUSTED_PROXY_COUNT", "2"),
]


@pytest.mark.parametrize(("name", "value"), COUNTS)
def test_a_count_given_to_another_package_is_ours_unless_we_have_one(
    settings, configure, name, value
):
    configure(EXEMPT=["203.0.113.7"])
    hops = "192.0.2.1, 203.0.113.7, 10.0.0.2"
    assert client_of("10.0.0.1", hops).text == "10.0.0.1"
    setattr(settings, name, value)
    client = client_of("10.0.0.1", hops)
    assert (client.text, client.exempt, client.shared) == ("203.0.113.7", True, False)
    configure(TRUSTED_PROXIES=1)
    assert client_of("10.0.0.1", hops).text == "10.0.0.2"


def test_of_counts_that_differ_the_one_that_cannot_be_forged_is_used(settings, configure):
    settings.REST_FRAMEWORK, settings.NINJA_NUM_PROXIES = {"NUM_PROXIES": 2}, 1
    assert client_of("10.0.0.1", "192.0.2.1, 203.0.113.7").text == "203.0.113.7"


@pytest.mark.parametrize(("name", "value"), SIGNS)
def test_with_a_sign_of_a_proxy_visitors_count_apart_whatever_they_write(
    settings, configure, client, name, value
):
    setattr(settings, name, value)
    configure(site={"rate": "60/min", "paths": "/*"})

    def get(forwarded, peer="10.0.0.1"):
        return client.get("/ok/", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=forwarded).status_code

    assert {get(f"203.0.113.{n}") for n in range(70)} == {200}
    assert [get(f"192.0.2.{n}, 198.51.100.1") for n in range(61)] == [200] * 60 + [429]
    assert [get(f"192.0.2.{n}", "198.51.100.2") for n in range(61)] == [200] * 60 + [429]
    assert current_runtime().addressing.shared_proxy is None


@pytest.mark.parametrize("peer", ["", "127.0.0.1"], ids=["unix socket", "setting"])
def test_an_address_found_by_a_sign_can_be_blocked_but_not_spared(
    settings, configure, client, db, peer
):
    settings.USE_X_FORWARDED_HOST = bool(peer)
    configure(site={"rate": "1/h", "paths": "/*"}, EXEMPT=["203.0.113.1"])
    Override.objects.create(action="allow", subject="ip:203.0.113.2")
    Override.objects.create(action="block", subject="ip:203.0.113.3")
    assert [
        statuses(client, "/ok/", 2, REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=f"203.0.113.{n}")
        for n in (1, 2, 3)
    ] == [[200, 429], [200, 429], [403, 403]]


@pytest.mark.parametrize("peer", ["10.0.0.5", "198.51.100.5"])
def test_with_no_sign_a_forged_header_escapes_no_limit_and_no_block(configure, client, db, peer):
    configure(site={"rate": "2/h", "paths": "/*"}, EXEMPT=["192.0.2.0/24"])

    def get(n):
        return client.get("/ok/", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=f"192.0.2.{n}").status_code

    assert [get(n) for n in range(3)] == [200, 200, 429]
    Override.objects.create(action="block", subject=f"ip:{peer}")
    assert get(9) == 403


def test_an_explicit_zero_outranks_every_sign_and_is_not_questioned(settings, configure, caplog):
    settings.USE_X_FORWARDED_HOST, settings.NINJA_NUM_PROXIES = True, 1
    configure(TRUSTED_PROXIES=0)
    assert {client_of("10.0.0.5", f"192.0.2.{n}").text for n in range(3)} == {"10.0.0.5"}
    assert (current_runtime().addressing.shared_proxy, caplog.text) == (None, "")


@pytest.mark.parametrize(
    ("proxies", "peer", "meta", "shared"),
    [
        (None, "", {}, True),
        (None, "10.0.0.1", {}, False),
        (None, "10.0.0.1", {"forwarded": "203.0.113.7"}, True),
        (None, "10.0.0.1", {"HTTP_X_REAL_IP": "203.0.113.7"}, True),
        (None, "10.0.0.1", {"HTTP_FORWARDED": "for=203.0.113.7"}, True),
        (None, "10.0.0.1", {"forwarded": "junk"}, False),
        (None, "10.0.0.1", {"forwarded": "10.0.0.1"}, False),  # as uvicorn leaves it
        (None, "198.51.100.1", {"forwarded": "203.0.113.7"}, False),
        (None, "", {"forwarded": "203.0.113.7"}, False),
        (None, "", {"forwarded": "203.0.113.7, 10.0.0.2"}, True),
        (0, "10.0.0.1", {"forwarded": "203.0.113.7"}, False),
        (NETWORKS, "192.168.0.1", {"forwarded": "203.0.113.7"}, False),
        (1, "10.0.0.1", {"forwarded": "203.0.113.7"}, False),
        (1, "10.0.0.1", {"forwarded": "unknown"}, True),
        (1, "10.0.0.1", {"HTTP_X_REAL_IP": "203.0.113.7"}, True),
    ],
)
def test_an_address_is_shared_if_it_is_unknown_or_a_proxys(configure, proxies, peer, meta, shared):
    configure(TRUSTED_PROXIES=proxies)
    assert client_of(peer, **meta).shared is shared


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ('host="x;for=192.0.2.9";for=192.0.2.60', "192.0.2.60"),
        ('for=192.0.2.60;host="x,for=192.0.2.9"', "192.0.2.60"),
        (r'host="x\",for=192.0.2.9;\\";For="192.0.2.60:_port"', "192.0.2.60"),
        (f'host="{"x" * 300}"; for=192.0.2.60', "192.0.2.60"),
        ("x-for=192.0.2.9;by=192.0.2.8;for=192.0.2.60", "192.0.2.60"),
        ('for="192.0.2.9, for=192.0.2.60', "192.0.2.60"),
        ('for=192.0.2.9;host=", for="[2001:db8::7]:443"', "2001:db8::7"),
        ("for=192.0.2.9, for=_hidden", "10.0.0.1"),
        ('for=192.0.2.9, host="for=192.0.2.9"', "10.0.0.1"),
        ('for=192.0.2.9;host="', "10.0.0.1"),
    ],
)
def test_forwarded_is_read_with_its_quoted_strings(configure, header, expected):
    configure(TRUSTED_PROXIES=1, CLIENT_IP_HEADER="Forwarded")
    assert client_of("10.0.0.1", HTTP_FORWARDED=header).text == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("2001:db8:1:2:3:4:5:6:46532", "2001:db8:1:2:3:4:5:6"),
        ("2001:db8::6:443", "2001:db8::6"),
        ("2001:db8:::443", "2001:db8::"),
        ("[2001:db8::6]:443", "2001:db8::6"),
        ("198.51.100.10:46532", "198.51.100.10"),
    ],
)
def test_cloudfronts_port_is_not_taken_for_part_of_the_address(configure, header, expected):
    configure(TRUSTED_PROXIES=1, CLIENT_IP_HEADER="cloudfront-viewer-address")
    assert client_of("10.0.0.1", HTTP_CLOUDFRONT_VIEWER_ADDRESS=header).text == expected


TRANSLATED = [
    "64:ff9b::192.0.2.45",
    "64:ff9b:1:fffe::192.0.2.45",
    "::ffff:0:192.0.2.45",
    "::192.0.2.45",
    "2002:c000:22d:7::1",
    "2001:0:4136:e378:8000:63bf:3fff:fdd2",
]


@pytest.mark.parametrize("address", TRANSLATED)
def test_an_ipv6_form_of_an_ipv4_client_is_that_client_and_matches_by_either(
    configure, client, db, address
):
    assert client_of(address).subject == targets.of_address(address).subject == "ip:192.0.2.45"
    for exempt in "192.0.2.45", address, f"{address}/64":
        configure(EXEMPT=[exempt])
        assert client_of(address).exempt
    configure()
    for form in "192.0.2.0/24", f"{address}/64":
        block = Override.objects.create(action="block", subject=targets.of_address(form).subject)
        assert statuses(client, "/ok/", 1, REMOTE_ADDR=address) == [403]
        block.delete()


@pytest.mark.parametrize("address", ["2002:7f00:1::1", "64:ff9b::10.0.0.1", "::1", "::2"])
def test_an_ipv6_address_cannot_pass_for_a_private_ipv4_one(configure, address):
    configure(EXEMPT=["127.0.0.1", "10.0.0.0/8"], TRUSTED_PROXIES=["127.0.0.1", "10.0.0.0/8"])
    client = client_of(address, "203.0.113.7")
    assert (client.address.version, client.exempt) == (6, False)


@pytest.mark.parametrize(
    ("heading", "header", "value"),
    [
        ("Behind a load balancer", "X-Forwarded-For", "192.0.2.{n}, 203.0.113.{who}, 10.1.1.1"),
        ("Behind Cloudflare", "CF-Connecting-IP", "203.0.113.{who}"),
        (
            "Behind Google's load balancer",
            "X-Forwarded-For",
            "192.0.2.{n},203.0.113.{who},198.51.100.1",
        ),
        ("Behind CloudFront", "CloudFront-Viewer-Address", "2001:db8:{who}:2:3:4:5:6:465{n}"),
    ],
)
def test_each_recipe_counts_visitors_apart(recipe, settings, client, heading, header, value):
    recipe(heading, "docs/deploying.md")
    policies = {"site": {"rate": "60/min", "paths": ["/*"]}}
    settings.THROTTLEKIT = {**settings.THROTTLEKIT, "POLICIES": policies}
    for who in 1, 2:
        sent = [
            client.get("/ok/", REMOTE_ADDR="10.0.0.1", headers={header: value.format(n=n, who=who)})
            for n in range(61)
        ]
        assert [response.status_code for response in sent] == [200] * 60 + [429]
