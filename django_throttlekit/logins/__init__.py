"""The login guard: what it counts, whom it trusts, and how it joins `authenticate()`."""
