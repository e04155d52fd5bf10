# MoBA's hybrid training, on any variant: routed for nine tenths of the run, then full attention.
model:
  routing:
    full_after: 0.9
