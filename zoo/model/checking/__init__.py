"""Checks that a design is sound: that it is causal, decodes as it trains, and so on.

Read `soundness.py` for which checks run when, `checks.py` for the checks, and `subject.py` for the
small model that they run on.
"""
