"""Microseconds per step on a GPU in each schedule that a shape allows, to set the compiler's thresholds."""

import argparse
import sys
import traceback
from unittest import mock

from contenders import Setting
from measure import measure
from report import hardware, print_table, ratio, sized
from workloads import parse

from anymlp.compiler.cuda import executable
from anymlp.compiler.cuda.device import open_device
from anymlp.compiler.cuda.program import make_program
from anymlp.compiler.cuda.schedules import SCHEDULES

# Each lies near a border between two schedules.
SHAPES = [
    "tiny",
    "12-48-24-4:tanh:64",
    "10-64-64-2:relu:64",
    "10-64-64-2:relu:64*32",
    "10-64-64-2:relu:64*128",
    "784-32-10:relu:128",
    "300-128-64-10:relu:256",
    "300-128-64-10:relu:8192",
    "32-128-128-128-128-128-128-128-1:tanh:256",
    "2-128-128-128-1:relu:65536",
    "32-96-96-96-96-96-1:relu:16384",
]


def row(shape: str, setting: Setting, failed: list[str]) -> list[object]:
    device, times = open_device(0), {}
    with mock.patch.object(executable, "make_program", wraps=make_program) as make:
        for schedule in SCHEDULES:
            try:
                with mock.patch.object(device, "schedule", schedule):
                    times[schedule] = measure("anymlp", parse(shape), setting)["step_us"]
            except Exception as error:  # the other figures are still wanted
                if "does not fit" not in str(error):
                    traceback.print_exc()
                    failed.append(f"{schedule} on {shape}")
    if not times:
        return [shape]
    chosen = make_program(make.call_args.args[0], device.limits).schedule
    return [shape, *map(times.get, SCHEDULES), chosen, ratio(times.get(chosen), min(times.values()))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="names, or shapes such as 30-200-4:tanh:64")
    arguments, setting = Setting.parse(parser, gpu=True)
    failed: list[str] = []
    rows = (row(shape, setting, failed) for shape in arguments.shapes or sized(SHAPES, SHAPES[2:4]))
    header = ["Workload", *SCHEDULES, "Chosen", "Chosen / fastest"]
    print_table(f"Microseconds per step, {hardware(gpu=True)}, {setting.precision}", header, rows)
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")
