"""For the subcommands that read or change counters."""

from django_throttlekit.runtime import current_runtime
from django_throttlekit.stores.embedded import EmbeddedStore


def require_the_workers_store() -> None:
    """Run as another user of the system, a command would work on counters that nobody uses."""
    store = current_runtime().stores.primary.store
    if isinstance(store, EmbeddedStore) and (fault := store.foreign_file()):
        raise ValueError(fault)
