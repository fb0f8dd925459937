"""The `THROTTLEKIT` setting, read and checked in one place."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from django.conf import settings

from django_throttlekit.errors import ConfigError, unknown
from django_throttlekit.logins.policies import with_defaults
from django_throttlekit.policies.addresses import Addressing, Network, parse_network
from django_throttlekit.policies.hooks import Hook, is_hook
from django_throttlekit.policies.keys import meta_name
from django_throttlekit.policies.options import STORE_ERROR_MODES, choice, flag, items, whole
from django_throttlekit.policies.policy import Policy

HEADER_FAMILIES = ("ietf", "x-ratelimit")
OUR_PROXIES = "THROTTLEKIT['TRUSTED_PROXIES']"
# The project's other settings that we read.
BORROWED = (
    *("REST_FRAMEWORK", "NINJA_NUM_PROXIES", "ALLAUTH_TRUSTED_PROXY_COUNT"),
    *("SECURE_PROXY_SSL_HEADER", "USE_X_FORWARDED_HOST", "AUTHENTICATION_BACKENDS"),
)


def _state_dir() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA")
    base = Path(home or os.path.expanduser("~/.local/state"))
    # With no home, name a place that cannot be written, so that the temporary one is used.
    return (base if base.is_absolute() else Path(os.devnull)) / "django-throttlekit"


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    enabled: bool = True
    cache: str | None = None
    state_dir: Path = field(default_factory=_state_dir)
    policies: Mapping[str, Policy] = field(default_factory=dict)
    trusted_proxies: int | tuple[Network, ...] | None = None  # None if no setting gives it
    proxies_from: str = ""  # the setting that gave `trusted_proxies`
    proxy_sign: bool = False  # whether Django's own settings show that there is a proxy
    in_development: bool = False  # DEBUG is on, or this is a test
    client_ip_header: str = "X-Forwarded-For"
    ipv6_prefix: int = 64
    exempt: tuple[Network, ...] = ()
    tier: Hook | None = None
    headers: frozenset[str] = frozenset(HEADER_FAMILIES)
    denied_view: Hook | None = None
    on_store_error: str = "local"
    store_timeout: float = 0.25
    audit: bool = True
    audit_days: int = 30

    def addressing(self) -> Addressing:
        return Addressing(
            proxies=self.trusted_proxies,
            header=meta_name(self.client_ip_header),
            ipv6_prefix=self.ipv6_prefix,
            exempt=self.exempt,
            proxy_sign=self.proxy_sign,
            in_development=self.in_development,
        )


def _cache(value: object) -> str:
    if not isinstance(value, str) or value not in settings.CACHES:
        raise ValueError(f"Name an alias in CACHES. {unknown(value, settings.CACHES)}")
    return value


def _directory(value: object) -> Path:
    path = Path(os.path.expanduser(value)) if isinstance(value, str | os.PathLike) else None
    if not path or not path.is_absolute():
        raise ValueError("Give the absolute path of a directory.")
    return path


def _networks(value: object) -> tuple[Network, ...]:
    networks = []
    for item in items(value):
        try:
            networks.append(parse_network(item))
        except ValueError:
            reason = f'{item!r} is not an address or a network. Write "10.0.0.0/8" or "::1".'
            raise ValueError(reason) from None
    return tuple(networks)


def _proxies(value: object) -> int | tuple[Network, ...]:
    if isinstance(value, int | float) or str(value).strip().isdigit():
        return whole(value, 0, 20)
    networks = _networks(value)
    if any(network.prefixlen == 0 for network in networks):
        raise ValueError("That trusts every client to name itself. Give the number of proxies.")
    return networks or 0


def _header(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]+", value.strip(), re.ASCII):
        raise ValueError('Give the name of a header, such as "CF-Connecting-IP".')
    return value.strip().removeprefix("HTTP_")


def _hook(value: object, where: str) -> Hook:
    if not is_hook(value):
        raise ValueError("Give a function, or its dotted path.")
    return Hook(value, where)


def _tier(value: object) -> Hook:
    hook = _hook(value, "THROTTLEKIT['TIER']")
    hook.check()
    return hook


def _denied_view(value: object) -> Hook:
    hook = _hook(value, "THROTTLEKIT['DENIED_VIEW']")
    if not hook.takes(2):
        raise ValueError("It must take (request, decision).")
    return hook


def _timeout(value: Any) -> float:
    seconds = float(value) if re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*", str(value)) else 0
    if not 0.001 <= seconds <= 60:
        raise ValueError("Give seconds from 0.001 to 60, such as 0.25.")
    return seconds


def _mapping(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError('Give a dict, such as {"site": {"rate": "300/min", "paths": ["/*"]}}.')
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    "ENABLED": flag,
    "CACHE": _cache,
    "STATE_DIR": _directory,
    "POLICIES": _mapping,
    "TRUSTED_PROXIES": _proxies,
    "CLIENT_IP_HEADER": _header,
    "IPV6_PREFIX": lambda value: whole(value, 16, 128),
    "EXEMPT": _networks,
    "TIER": _tier,
    "HEADERS": lambda value: frozenset(choice(v, HEADER_FAMILIES) for v in items(value)),
    "DENIED_VIEW": _denied_view,
    "ON_STORE_ERROR": lambda value: choice(value, STORE_ERROR_MODES),
    "STORE_TIMEOUT": _timeout,
    "AUDIT": flag,
    "AUDIT_DAYS": lambda value: whole(value, 1, 3660),
}
_MAY_BE_NONE = ("CACHE", "STATE_DIR", "TRUSTED_PROXIES", "TIER", "DENIED_VIEW")


def _policy(name: str, options: object) -> Policy:
    where = f"THROTTLEKIT['POLICIES'][{name!r}]"
    if not isinstance(options, Mapping):
        raise ConfigError("E002", where, options, 'Give its options, such as {"rate": "100/min"}.')
    policy = Policy.build(name, options, where)
    for hook in policy.hooks:
        hook.check()
    return policy


def others_proxy_counts() -> dict[str, int]:
    """The counts given to DRF, ninja and allauth, by setting. None of them is imported."""
    drf = getattr(settings, "REST_FRAMEWORK", None) or {}
    given = {
        "REST_FRAMEWORK['NUM_PROXIES']": drf.get("NUM_PROXIES"),
        "NINJA_NUM_PROXIES": getattr(settings, "NINJA_NUM_PROXIES", None),
        "ALLAUTH_TRUSTED_PROXY_COUNT": getattr(settings, "ALLAUTH_TRUSTED_PROXY_COUNT", None),
    }
    counts = {}
    for name, value in given.items():
        with suppress(ValueError):  # unset, or invalid, which its own package reports
            counts[name] = whole(value, 0, 20)
    return counts


def _with_proxies(config: Config) -> Config:
    """Fill in what the project has said about its proxies elsewhere."""
    if config.trusted_proxies is not None:
        return replace(config, proxies_from=OUR_PROXIES)
    if counts := others_proxy_counts():
        least = min(counts, key=counts.__getitem__)  # too many would let a client name itself
        return replace(config, trusted_proxies=counts[least], proxies_from=least)
    sign = settings.SECURE_PROXY_SSL_HEADER or settings.USE_X_FORWARDED_HOST
    return replace(config, proxy_sign=bool(sign))


def read() -> tuple[Config, list[ConfigError]]:
    """Read the settings. Gives the valid part of them, and an error for each invalid value."""
    given = getattr(settings, "THROTTLEKIT", {})
    if not isinstance(given, Mapping):
        return Config(), [ConfigError("E002", "THROTTLEKIT", given, "Give a dict.")]
    values, errors = {}, []
    for name, value in given.items():
        where = f"THROTTLEKIT[{name!r}]"
        try:
            if name not in _READERS:
                raise ConfigError("E001", where, value, unknown(name, _READERS))
            if value is not None or name not in _MAY_BE_NONE:
                values[name.lower()] = _READERS[name](value)
        except ConfigError as error:
            errors.append(error)
        except ValueError as error:
            errors.append(ConfigError("E002", where, value, error))

    policies = {}
    for name, options in with_defaults(values.pop("policies", {})).items():
        try:
            policy = _policy(name, options)
            policies[policy.name] = policy
        except ConfigError as error:
            errors.append(error)

    config = _with_proxies(Config(policies=policies, **values))
    if config.addressing().header != "HTTP_X_FORWARDED_FOR" and not config.trusted_proxies:
        reason = "It is believed only from a trusted proxy. Set THROTTLEKIT['TRUSTED_PROXIES'] too."
        where = "THROTTLEKIT['CLIENT_IP_HEADER']"
        errors.append(ConfigError("E002", where, config.client_ip_header, reason))
    return config, errors


def policy_names() -> list[str]:
    """The names under POLICIES, including those of invalid policies."""
    given = getattr(settings, "THROTTLEKIT", {})
    policies = given.get("POLICIES") if isinstance(given, Mapping) else None
    return list(policies) if isinstance(policies, Mapping) else []
