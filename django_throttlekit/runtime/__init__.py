"""What a process holds: its stores, its snapshot of the policies, and its background work."""

from django_throttlekit.runtime.lifetime import (
    aready_runtime,
    current_runtime,
    discard_runtime,
    ready_runtime,
)
from django_throttlekit.runtime.process import Runtime

__all__ = ["Runtime", "aready_runtime", "current_runtime", "discard_runtime", "ready_runtime"]
