"""Counters in one private SQLite file, which the workers of a host share."""
