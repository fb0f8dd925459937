"""The one way to a decision: plan, store, judge, report, and later settle. No HTTP is here."""
