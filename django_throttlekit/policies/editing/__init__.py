"""Policies as an operator lists and edits them."""
