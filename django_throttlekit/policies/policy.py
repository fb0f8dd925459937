"""A policy: its options, checked together and compiled into limits."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from types import EllipsisType, MappingProxyType
from typing import Any, Unpack
from urllib.parse import quote

from django_throttlekit.core.forks import ForkSafeLock
from django_throttlekit.core.log import log_bytes
from django_throttlekit.core.rates import Rate
from django_throttlekit.core.types import Algorithm, Limit
from django_throttlekit.errors import ConfigError
from django_throttlekit.errors import gettext as _
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.limits import Compiler, Limits, fingerprint
from django_throttlekit.policies.options import (
    DEFAULTS,
    LIMITS,
    OPTIONS,
    CountIf,
    hooks_in,
    read_options,
)
from django_throttlekit.policies.typing import PolicyOptions, RateOption

MAX_NAME = 200
_BANNABLE = ["ip"], ["user"]  # with any other key, a client could choose whom to get banned


def with_rate(rate: object, options: Mapping[str, object]) -> dict[str, object]:
    """The options with the rate among them. `...` leaves it out, since None means unlimited."""
    return dict(options) if rate is ... else {"rate": rate, **options}


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Policy:
    """A named set of limits. The options are those of `THROTTLEKIT["POLICIES"]`."""

    name: str
    where: str  # where its options stand, for error messages
    hidden: bool  # whether clients see a digest in place of its name
    options: Mapping[str, Any]  # as they were given
    parsed: Mapping[str, Any]  # every option as it was read, or its default

    # The parsed options that have a field of their own:
    rate: tuple[Rate, ...] | Hook
    plan: Hook | None
    tiers: Mapping[str, Limits]
    keys: tuple[Key, ...]
    algorithm: Algorithm
    burst: int | None
    cost: int | Hook
    methods: frozenset[str] | None
    paths: tuple[str, ...]
    views: tuple[str, ...]
    exclude: tuple[str, ...]
    dry_run: bool
    count_if: CountIf | None
    concurrency: int

    # What follows from them:
    compiler: Compiler
    limits: Limits  # those of `rate`, unless a callable gives that
    hooks: tuple[Hook, ...]
    by_address: bool  # whether its key is just "ip"
    needs_user: bool
    needs_thread: bool  # finding its subject or rate may query the database or parse a body

    def __init__(
        self, name: str, rate: RateOption | EllipsisType = ..., **options: Unpack[PolicyOptions]
    ) -> None:
        vars(self).update(_compile(name, with_rate(rate, options), f"Policy({name!r})", False))
        in_code.add(self.name, self)

    @classmethod
    def build(
        cls, name: str, options: Mapping[str, object], where: str, *, hidden: bool = False
    ) -> "Policy":
        """Make a policy from settings, a decorator or a row. It is not added to `in_code`."""
        policy = cls.__new__(cls)
        vars(policy).update(_compile(name, options, where, hidden))
        return policy

    def changed(self, changes: Mapping[str, object], where: str) -> "Policy":
        """A copy with some options changed. A new algorithm drops the old one's own options."""
        options = dict(self.options)
        if read_options(changes, where).get("algorithm", self.algorithm) != self.algorithm:
            options.update({name: None for name, option in OPTIONS.items() if option.algorithm})
        return Policy.build(self.name, {**options, **changes}, where, hidden=self.hidden)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Policy({self.name!r}{options})"

    @property
    def label(self) -> str:
        """The name that clients see."""
        return self.compiler.label

    @property
    def guards_credentials(self) -> bool:
        """Whether the policy limits guesses: it counts failures, or by a typed field."""
        counts_failures = self.count_if is not None and 200 not in self.count_if.statuses
        typed = any(key.spec.subject_prefix == "field:" for key in self.keys)
        return counts_failures or typed or self.name.startswith("login:")

    @property
    def guards_other_accounts(self) -> bool:
        """Whether the policy limits guesses but not by user, so a user's allow must not lift it."""
        return self.guards_credentials and not any(k.kind == "user" or k.hook for k in self.keys)

    @property
    def counts_strangers_together(self) -> bool:
        return not any(key.kind == "user" or key.spec.counts_by_value for key in self.keys)

    def limits_for(
        self, rates: tuple[Rate, ...], *, burst: int | None = None, concurrency: int | None = None
    ) -> Limits:
        """The limits for rates that a callable or an override gives. May raise ValueError."""
        return self.compiler.limits(rates, burst, concurrency or self.concurrency)

    def known_limits(self) -> list[Limit]:
        """A limit for each counter that this process knows the policy to use."""
        in_tiers = [limit for limits in self.tiers.values() for limit in limits]
        every = [*self.compiler.known(), *in_tiers, *self.limits]
        return list({limit.counter: limit for limit in every}.values())

    def check_size(self, max_bytes: int, store: str) -> None:
        cost = None if isinstance(self.cost, Hook) else self.cost or 1
        for option, limits in [("rate", self.limits), *(("tiers", t) for t in self.tiers.values())]:
            logs = [x for x in limits if x.is_rate and x.algorithm is Algorithm.SLIDING_WINDOW]
            if any(log_bytes(limit, cost) > max_bytes for limit in logs):
                reason = _(
                    "An exact log of so many hits does not fit the %s store. "
                    'Use the algorithm "sliding_counter".'
                )
                place = f"{self.where}[{option!r}]"
                raise ConfigError("E007", place, self.options[option], reason % store, option)


class Registry:
    """Policies by name, each held only for as long as something else uses it."""

    def __init__(self) -> None:
        self._by_name: dict[str, weakref.WeakSet[Policy]] = {}
        self._sweep_at = 1024
        self._lock = ForkSafeLock()

    def add(self, name: str, policy: Policy) -> None:
        with self._lock:
            if len(self._by_name) >= self._sweep_at:
                self._by_name = {name: same for name, same in self._by_name.items() if same}
                self._sweep_at = max(1024, 2 * len(self._by_name))
            self._by_name.setdefault(name, weakref.WeakSet()).add(policy)

    def clear(self) -> None:
        with self._lock:
            self._by_name = {}

    def named(self, name: str) -> list[Policy]:
        with self._lock:
            return sorted(self._by_name.get(name, ()), key=repr)

    def all(self) -> list[Policy]:
        with self._lock:
            return [policy for name in list(self._by_name) for policy in self.named(name)]


in_code = Registry()  # the policies that code declares, so that the admin can list them


def _compile(name: str, given: Mapping[str, object], where: str, hidden: bool) -> dict[str, object]:
    """The values of a policy's fields."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or len(name) > MAX_NAME:
        reason = _("Name the policy with printable text of up to %d characters.") % MAX_NAME
        raise ConfigError("E004", where, name, reason, "name")
    name, read = name.strip(), read_options(given, where)

    def conflict(option: str, reason: object) -> ConfigError:
        return ConfigError("E005", f"{where}[{option!r}]", given.get(option), reason, option)

    if found := _conflict(read, unlimited="rate" in given):
        raise conflict(*found)
    parsed = {**DEFAULTS, **read}
    keys, methods, dry_run = parsed["key"], parsed["method"], parsed["dry_run"]
    rate, concurrency = parsed["rate"] or (), parsed["concurrency"] or 0
    hooks = tuple(hooks_in(tuple(read.values())))
    compiler = Compiler(
        name=name,
        label=f"limit-{fingerprint(name)[:6]}" if hidden else quote(name, ":/ "),
        identity=(name, [*map(str, keys)], sorted(methods or ()), dry_run),
        algorithm=parsed["algorithm"],
        buckets=parsed["buckets"],
        penalty=parsed["penalty"],
        refunds="count_if" in read,
        dry_run=dry_run,
        thresholds=parsed["notify_at"] or (),
        on_store_error=parsed["on_store_error"],
    )
    option = "rate"
    try:
        limits = compiler.limits(
            () if isinstance(rate, Hook) else rate, parsed["burst"], concurrency
        )
        option = "tiers"
        tiers = {t: compiler.limits(r, None, concurrency) for t, r in parsed["tiers"].items()}
    except ValueError as error:
        raise conflict(option, error) from None
    varies = isinstance(rate, Hook) or "plan" in read
    if "notify_at" in read and not (varies or any(x.is_quota for x in compiler.known())):
        raise conflict("notify_at", _('It applies to a quota, such as "1000/month". Give one.'))
    needs_user = Key("user") in keys or bool(tiers)
    return {
        "name": name,
        "where": where,
        "hidden": hidden,
        "options": MappingProxyType({o: v for o, v in given.items() if o in read or o == "rate"}),
        "parsed": MappingProxyType(parsed),
        "rate": rate,
        "plan": parsed["plan"],
        "tiers": MappingProxyType(tiers),
        "keys": keys,
        "algorithm": compiler.algorithm,
        "burst": parsed["burst"],
        "cost": parsed["cost"],
        "methods": methods,
        "paths": parsed["paths"],
        "views": parsed["views"],
        "exclude": parsed["exclude"],
        "dry_run": dry_run,
        "count_if": parsed["count_if"],
        "concurrency": concurrency,
        "compiler": compiler,
        "limits": limits,
        "hooks": hooks,
        "by_address": keys == (Key("ip"),),
        "needs_user": needs_user,
        "needs_thread": needs_user or bool(hooks) or any(key.spec.may_block for key in keys),
    }


def _conflict(read: Mapping[str, Any], unlimited: bool) -> tuple[str, str] | None:
    """An option that does not go with the others, and why."""
    present = {name: option for name, option in OPTIONS.items() if name in read}
    for name, option in present.items():
        if option.given_by_plan and "plan" in read:
            return name, _("The policy's `plan` gives its rates. Keep one of the two.")
    if not (unlimited or any(read.get(name) for name in LIMITS)):
        return "rate", _('Give a rate, such as "100/min", tiers, a plan, concurrency or max_wait.')
    rated = unlimited or "plan" in read or read.get("tiers")
    algorithm = read.get("algorithm", DEFAULTS["algorithm"]).name.lower()
    for name, option in present.items():
        if option.needs_rate and not rated:
            return name, _("It applies to a rate. Give one.")
        if option.algorithm not in ("", algorithm):
            return name, _("It applies only to the algorithm %s.") % option.algorithm
    if "ban" in read and [key.kind for key in read.get("key", DEFAULTS["key"])] not in _BANNABLE:
        return "ban", _('A ban needs a policy of its own, with the key "ip", "ip/24" or "user".')
    if "ban" in read and ("plan" in read or isinstance(read.get("rate"), Hook)):
        return "ban", _('A ban needs a policy of its own, with a fixed rate such as "2/h".')
    return None
