"""Find out what each layer caches and reads by running it, so that no variant has to declare it.

Read `facts.py` for what is found, `survey.py` for how, and `abilities.py` for what follows from it.
"""
