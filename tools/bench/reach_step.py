"""usage: reach_step.py WORKLOAD FILE

Makes steps 0 to 3 of one of gpu_steps.py's workloads. FILE gets the times of steps 0 and 2, and the moment when step 3
began.
"""

import json
import sys
import time
from pathlib import Path

import torch
from gpu_steps import build_step


def main() -> None:
    step = build_step(sys.argv[1])
    start, ends = time.time(), []
    for _ in range(3):
        step()
        torch.cuda.synchronize()
        ends.append(time.time())
    times = {"first_step_s": ends[0] - start, "step_s": ends[2] - ends[1], "reached": ends[2]}
    Path(sys.argv[2]).write_text(json.dumps(times))
    step()


if __name__ == "__main__":
    main()
