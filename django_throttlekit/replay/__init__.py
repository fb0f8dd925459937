"""Runs access logs through policies, on the logs' own clock, touching nothing that is live."""
