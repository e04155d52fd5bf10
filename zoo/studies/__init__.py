"""From a question to a figure.

Running:   study (the file) → plan (checked runs) → sweep → executors, slots, slurm → worker
Ranking:   results → fairness → comparison → ranking → differences, statistics
Reporting: tables, finding → display, figures → page, latex → report → standings, which
           `zoo.compare` returns

Ranking and reporting import no PyTorch, so that `zoo compare` starts at once.
"""
