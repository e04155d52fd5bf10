"""`zoo fit`: recipes, run folders and signals around the module and Lightning's Trainer.

Start with `launch.py`. A command passes through these stages:

    overlays    recipe files, flags and dicts, each with some settings (`recipes.py`, `settings.py`)
    recipe      the overlays merged, with every setting present (`resolving.py`)
    Experiment  a recipe that has been checked, with its data and costs (`experiment.py`)
    Run         the folders that training an experiment fills (`recording.py`, `saving.py`)

`identity.py` says when two runs are the same, and `resuming.py` which one goes on.
"""
