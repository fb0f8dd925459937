import pytest

from django_throttlekit import runtime
from tests.support import statuses

NETWORKS = ["10.0.0.0/8", "2001:db8:ffff::/48"]


def client_of(peer, forwarded=None, **meta):
    if forwarded is not None:
        meta["HTTP_X_FORWARDED_FOR"] = forwarded
    return runtime.current().addressing.client({"REMOTE_ADDR": peer, **meta})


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


@pytest.mark.parametrize("peer", ["", "127.0.0.1", "172.17.0.1"])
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
