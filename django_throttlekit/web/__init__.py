"""Code that the entry points for HTTP share: callers, a request's state, headers and responses."""
