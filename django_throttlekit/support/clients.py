"""Finding clients. A client is a user, address, key or instance, with its subjects."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.apps import apps
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_throttlekit.audit import denial_search
from django_throttlekit.errors import shown
from django_throttlekit.models import Denial, Override
from django_throttlekit.policies import subjects
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.support import targets
from django_throttlekit.support.names import instances_of, names, unknown_models, with_typed_names
from django_throttlekit.support.synthetic_request import SCHEMES
from django_throttlekit.support.targets import Target


@dataclass(frozen=True, kw_only=True)
class ClientProfile:
    """One client, as its page in the admin shows it."""

    target: Target
    name: str
    targets: list[Target]  # for a user, also what they type to sign in
    instance: Any = None  # the user or other model instance, if it exists

    @property
    def subject(self) -> str:
        return self.target.subject

    @property
    def subjects(self) -> list[str]:
        return targets.subjects_in(self.targets)

    @property
    def user(self) -> Any:
        return self.instance if self.subject.startswith("user:") else None

    @cached_property
    def typed(self) -> dict[str, str]:
        """A name for each digest of what a user types to sign in."""
        return targets.typed_by([self.user] if self.user else [])

    def owns(self, subject: str) -> bool:
        """Whether a subject is one of theirs, has one as a part, or lies in their network."""
        return not set(self.subjects).isdisjoint(targets.widening(subject))

    def denials(self) -> QuerySet[Denial]:
        return Denial.objects.filter(denial_search.about_any(self.targets)).order_by(
            "-minute", "-id"
        )


def load(target: Target, typed: Mapping[str, str] | None = None) -> ClientProfile:
    """The client that a target stands for, even a deleted user. ValueError if it is no subject."""
    subject, alias = target
    is_subject = re.fullmatch(r"global|[\w.]+:[!-~]+", subject, re.ASCII) and len(subject) <= 200
    if not is_subject or not re.fullmatch(r"(field:[0-9a-f]{32})?", alias):
        raise ValueError(_("%s is not the subject of one client.") % shown(subject))
    instance = instances_of([subject]).get(subject)
    is_user = instance is not None and subject.startswith("user:")
    return ClientProfile(
        target=target,
        name=names([subject], typed)[subject],
        targets=targets.of_account(instance) if is_user else [target],
        instance=instance,
    )


def spelled(named: list[list[Target]], found: Iterable[str]) -> dict[str, str]:
    """Subjects as a command prints them. A digest of a named user's login becomes their name."""
    typed = {name: words for each in named for name, words in load(each[0]).typed.items()}
    return with_typed_names(found, typed)


def plainly_named(text: str) -> list[Target]:
    """The users whose name, email or ID the text is, and the address or subject that it is."""
    found = [Target(subjects.of_user_id(user.pk)) for user in targets.users(text)]
    for read in targets.of_address, targets.of_digests, _read_subject:
        with suppress(ValueError):
            found.append(read(text))
    return found


def find(text: str) -> list[Target]:
    """Whoever a name, an email, an address, a subject or a key's value could mean.

    Text that fits nobody is taken for a key's value.
    """
    found = plainly_named(text)
    if not found:
        found += _token_owners(text)
        found += (Target(subjects.of_user_id(user.pk)) for user in targets.users_called(text))
    spellings = [targets.of_key(each) for each in (text, *(f"{s} {text}" for s in SCHEMES))]
    # A user's page covers what they type at a login, so only the value as a key counts here.
    found += [target for target in spellings if is_known(target)]
    return list(dict.fromkeys(found or spellings[:1]))


def _read_subject(text: str) -> Target:
    """Read a typed subject, but not a secret such as "sk.live:a1b2" that only looks like one."""
    target = targets.of_subject(text)
    if unknown_models(target.subject):
        raise ValueError(text)
    return target


def _token_owners(text: str) -> Iterator[Target]:
    if apps.is_installed("rest_framework.authtoken"):
        tokens = apps.get_model("authtoken", "Token").objects.filter(key=text.split()[-1])
        yield from (Target(subjects.of_user_id(token.user_id)) for token in tokens)


def is_known(key: Target) -> bool:
    """Whether anything is stored about a key's value."""
    subject = key.subject
    return (
        Denial.objects.filter(digest=subject).exists()
        or Override.objects.filter(subject=subject).exists()
        or quotas.periods(subject).exists()
    )
