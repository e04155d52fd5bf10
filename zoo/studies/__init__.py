"""Studies: train several designs with all else equal, and say which is better.

    sweeping/    Plan a study's runs, and run them here or on Slurm. `running.py` is `zoo.sweep`.
    reporting/   Tables, figures and files. `standings.py` is `zoo.compare`.
    judging/     Read runs, sort them into fair rankings, and give each arm a verdict.

Each package imports only from those below it. Judging and reporting import no PyTorch, so that
`zoo compare` starts at once; only `reporting/serving.py` does, when it is asked for.

An *arm* is one design in a study, with a *run* for each seed. A *group* holds the arms that are
ranked against one *baseline*. A *control* is an arm that should lose: if it does not, the runs are
too small to rank designs. An *exam* scores a finished run at another length, or on a harness task.
"""
