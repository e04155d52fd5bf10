"""From a question to a figure.

Running:   study (the file) → plan (checked runs) → schedule, search (which to run next) → sweep
           → executors, slots, slurm, watching → worker
Ranking:   results → fairness → comparison → ranking, caveats → differences → noise, clusters,
           statistics
Reporting: tables, finding → display, figures → page, latex → report → standings, which
           `zoo.compare` returns

Ranking and reporting import no PyTorch, so that `zoo compare` starts at once.
"""
