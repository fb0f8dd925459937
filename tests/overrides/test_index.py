import random
from ipaddress import ip_address

from django_throttlekit.overrides.index import OverrideIndex, Rule, check
from django_throttlekit.policies.addresses import Addressing

SUBJECTS = ["ip:192.0.2.1", "ip:192.0.2.0/24", "ip:2001:db8::/32", "user:1", "key:a", "global"]


def rule(pk, subject, action="block", policy="", alias=""):
    return Rule(pk, action, subject, alias, policy, "", None)


def contents(index):
    targets = [*(check(rule(0, subject)) for subject in SUBJECTS), "field:a"]
    flags = bool(index), index.names_users, index.blocks_everywhere, index.blocks_users
    return [list(index.get(target)) for target in targets], index.host_bits, flags


def test_a_changed_index_equals_a_new_one_and_the_old_one_stays_as_it_was():
    dice, rules, index = random.Random(0), {}, OverrideIndex()
    for _ in range(500):
        pks = dice.sample(range(6), 2)
        removed = [rules.pop(pk) for pk in pks if pk in rules]
        added = [
            rule(
                pk,
                dice.choice([*SUBJECTS, "ip:nonsense"]),
                dice.choice(["block", "allow"]),
                dice.choice(["", "site"]),
                dice.choice(["", "field:a"]),
            )
            for pk in pks
            if dice.random() < 0.5
        ]
        rules.update((new.pk, new) for new in added)
        old, before = index, contents(index)
        index = index.changed(removed, added)
        assert contents(index) == contents(OverrideIndex(rules.values()))
        assert contents(old) == before


def test_only_a_block_for_all_policies_counts_as_one():
    some = OverrideIndex([rule(1, "user:1", policy="site"), rule(2, "ip:192.0.2.1", "allow")])
    every = OverrideIndex([rule(1, "user:1"), rule(2, "ip:192.0.2.1")])
    assert (some.names_users, some.blocks_users, some.blocks_everywhere) == (True, False, False)
    assert (every.blocks_users, every.blocks_everywhere) == (True, True)


def test_a_translated_client_is_found_by_either_form_of_its_address():
    index = OverrideIndex([rule(1, "ip:2002:c000:204::/64"), rule(2, "ip:192.0.2.0/24")])
    client = Addressing().at(ip_address("2002:c000:204::1"))
    assert [r.pk for r in index.at_address(client)] == [2, 1]


def test_a_tenants_user_is_a_user_and_a_user_at_an_address_is_not():
    subjects = ["user:1+tenant:acme", "user:1+ip:192.0.2.1", "user:1+ip:192.0.2.1+tenant:acme"]
    assert [OverrideIndex([rule(1, s)]).blocks_users for s in subjects] == [True, False, False]
