"""A cache backend that the package knows nothing of. It keeps its data in Redis."""

from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.redis import RedisCache


class ForeignCache(BaseCache):
    def __init__(self, location, params):
        super().__init__(params)
        self._inner = inner = RedisCache(location, params)
        self.add, self.get, self.set, self.delete = inner.add, inner.get, inner.set, inner.delete

    def close(self):
        for pool in self._inner._cache._pools.values():
            pool.disconnect()
