"""Quotas: plans, and the ledger that keeps their use in the database."""
