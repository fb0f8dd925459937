"""The audit: denials and totals, from a worker's memory to the admin's pages."""
