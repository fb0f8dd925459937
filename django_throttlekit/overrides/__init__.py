"""Overrides: blocks, allows and other rates for one client."""
