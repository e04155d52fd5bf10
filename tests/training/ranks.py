"""Run several `zoo` commands, given as JSON, in each process of a torchrun launch."""

import json
import sys

from zoo.cli import main

for command in json.loads(sys.argv[1]):
    main(command)
