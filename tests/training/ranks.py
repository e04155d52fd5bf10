"""Run several `zoo` commands, given as JSON, in each process of a torchrun launch."""

import json
import sys

import torch

from zoo.cli import main

# The strategies meet the compiler's graphs and not its C++, which another test has it generate.
torch.compiler.set_stance(force_backend="aot_eager")
for command in json.loads(sys.argv[1]):
    main(command)
