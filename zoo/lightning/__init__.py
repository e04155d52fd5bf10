"""`zoo.LanguageModel`, a LightningModule that any Trainer can run.

Start with `module.py`, which has the steps. `base.py` builds the model and handles checkpoints.
Reading recipes and keeping a run's folders is left to `zoo.training`.
"""
