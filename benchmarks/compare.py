"""Time `zoo compare`, start-up and every output included, on simulated runs.

python -m benchmarks.compare
"""

import statistics
import subprocess
import sys
import tempfile
import time

from tests.studies.simulated import write_run


def seconds(arms: int, seeds: int, points: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for arm in range(arms):
            for seed in range(seeds):
                loss = 2 + arm / 50 + (arm * seed % 7) / 500
                write_run(folder, f"arm{arm}", seed, loss, points=points)
        command, times = [sys.executable, "-m", "zoo", "compare", folder], []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times.append(time.perf_counter() - began)
    return statistics.median(times)


if __name__ == "__main__":
    for arms, seeds, points in ((3, 1, 60), (20, 10, 500)):
        runs = f"{arms * seeds} runs of {points} logged steps"
        print(f"{runs}: {seconds(arms, seeds, points):.1f} s")
