"""From a question to a figure.

Running:   study (the file) → plan (checked runs) → sweep → executors → worker
Reporting: results → fairness, statistics → comparison → tables → display, figures → report
For users: standings, which `zoo.compare` returns

Reporting imports no PyTorch, so that `zoo compare` starts at once.
"""
