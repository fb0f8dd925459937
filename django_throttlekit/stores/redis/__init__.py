"""Counters in Redis or Valkey: one script call, on connections of our own."""
