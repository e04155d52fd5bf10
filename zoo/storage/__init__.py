"""The files that a run leaves: checkpoints (`checkpoints.py`) and records (`records.py`).

`saved.py` presents any stored model in one form. `history.py` and `format_1.py` bring the files of
earlier releases up to date as they are read.
"""
