"""Plan a study's runs, and run them. Read `study.py` first.

Planning   study (the file) → planning (checked runs), with controls, conditions, equal_cache
           and values
Choosing   schedule (which runs the scores so far call for), with search → folders (what is
           left to do)
Running    local or slurm → worker (one run), with examining. watching shows the progress
"""
