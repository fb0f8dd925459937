"""Everything in force at one moment: settings, stored policies and overrides. It is read-only."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from django_throttlekit.errors import ConfigError, log_seldom
from django_throttlekit.errors import gettext as _
from django_throttlekit.overrides.index import OverrideIndex
from django_throttlekit.policies.binding import Binding, Changes, Compiled
from django_throttlekit.policies.options import LIMITS, hooks_in, read_options
from django_throttlekit.policies.policy import Policy, in_code
from django_throttlekit.policies.routing import Router

_MAX_COMPILED = 4096  # code may make a policy for each customer


class Row(NamedTuple):
    """A `StoredPolicy`, with just the options that are filled in."""

    name: str
    enabled: bool
    options: dict[str, object]


def check_row(row: Row) -> str:
    """Check each option by itself, and say where they stand."""
    where = f"StoredPolicy({row.name!r})"
    for option, parsed in read_options(row.options, where).items():
        if hooks_in(parsed):
            reason = _("A stored policy cannot name code. Define this in settings.")
            raise ConfigError("E006", f"{where}[{option!r}]", row.options[option], reason, option)
    return where


def apply_row(row: Row, base: Policy | None) -> Policy | None:
    """The policy that a row makes of `base`, or by itself. None if it waits for one from code."""
    where = check_row(row)
    if base:
        return base.changed(row.options, where)
    if row.options.keys() & {*LIMITS, "paths", "views"}:
        return Policy.build(row.name, row.options, where)
    return None


class Snapshot:
    def __init__(
        self,
        configured: Mapping[str, Policy],
        check: Callable[[Policy], None],
        rows: Iterable[Row] | None = None,
        overrides: OverrideIndex | None = None,
    ) -> None:
        """`check` refuses what the store cannot hold. `rows` is None until they are read."""
        self.complete = rows is not None
        self.rows = {row.name: row for row in rows or ()}
        self.overrides = None if overrides is None or overrides.is_empty else overrides
        self.problems: dict[str, ConfigError] = {}
        self._check = check
        # What `policy` has compiled so far. None stands for a policy that its row leaves as it is.
        self._with_row = weakref.WeakKeyDictionary[Policy, Policy | None]()
        self._with_changes: dict[tuple[str, Changes], Policy] = {}
        self._compiled: dict[tuple[Binding, ...], Compiled] = {}
        self.named: dict[str, Policy | None] = dict(configured)  # None if switched off
        for name, row in self.rows.items():
            base = configured.get(name) or next(iter(in_code.named(name)), None)
            policy = (self._apply(row, base) or base) if row.enabled else None
            if policy or not row.enabled:
                self.named[name] = policy
        self.router = Router((p, Binding(name)) for name, p in self.named.items() if p)

    def compiled(self, bindings: tuple[Binding, ...]) -> Compiled:
        if (known := self._compiled.get(bindings)) is None:
            if len(self._compiled) >= _MAX_COMPILED:
                self._compiled.clear()
            found = [(each, self.policy(each.policy, each.changes)) for each in bindings]
            known = self._compiled[bindings] = Compiled(found, self.overrides)
        return known

    def in_use(self) -> set[Policy]:
        """The policies that this worker has applied under this snapshot."""
        return {bound.policy for each in list(self._compiled.values()) for bound in each.bound}

    def policy(self, policy: Policy | str, changes: Changes | None = None) -> Policy | None:
        """The policy in force for one from code, or for a name. None if switched off or unknown."""
        if isinstance(policy, str):
            found = self.named.get(policy)
            if found is None and policy not in self.named:
                message = "No policy is named %r, so it limits nothing."
                log_seldom(("unknown", policy), message, policy)
            return self._changed(found, changes) if found and changes else found
        if (row := self.rows.get(policy.name)) is None:
            return policy
        if not row.enabled:
            return None
        if policy not in self._with_row:
            self._with_row[policy] = self._apply(row, policy)
        return self._with_row[policy] or policy

    def with_overrides(self, overrides: OverrideIndex) -> Self:
        other = copy.copy(self)
        other.overrides, other._compiled = None if overrides.is_empty else overrides, {}
        return other

    def _changed(self, policy: Policy, changes: Changes) -> Policy:
        key = policy.name, changes
        if (changed := self._with_changes.get(key)) is None:
            if len(self._with_changes) >= _MAX_COMPILED:
                self._with_changes.clear()
            where = f"@ratelimit(policy={policy.name!r})"
            changed = self._with_changes[key] = policy.changed(changes, where)
        return changed

    def _apply(self, row: Row, base: Policy | None) -> Policy | None:
        try:
            policy = apply_row(row, base)
            if policy:
                self._check(policy)
        except ConfigError as error:
            self.problems[row.name] = error
            log_seldom(error.text, "A stored policy is skipped: %s", error.text, every=3600)
            return None
        return policy
