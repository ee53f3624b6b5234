"""Microseconds per step on a GPU in each schedule that a shape allows, to set the compiler's thresholds."""

import argparse
from unittest import mock

from contenders import Setting
from measure import measure
from report import hardware, print_table
from workloads import parse

from anymlp.compiler.cuda import program
from anymlp.compiler.cuda.device import open_device
from anymlp.compiler.cuda.schedules import SCHEDULES

# Each lies near a border between two schedules.
SHAPES = [
    "default",
    "10-64-64-2:relu:64",
    "10-128-128-2:relu:32",
    "10-128-128-2:relu:32*8",
    "100-128-128-10:relu:256",
    "784-32-10:relu:128",
    "2-64-64-64-1:tanh:2048",
    "2-128-128-128-1:relu:65536",
    "32-96-96-96-96-96-1:relu:16384",
]


def row(shape: str, setting: Setting) -> list[object]:
    device, times = open_device(0), {}
    with mock.patch("anymlp.compiler.cuda.machine.make_program", wraps=program.make_program) as make:
        for device.schedule in SCHEDULES:
            try:
                times[device.schedule] = measure("anymlp", parse(shape), setting)["step_us"]
            except ValueError as error:
                if "does not fit" not in str(error):
                    raise
    chosen = program.make_program(make.call_args.args[0], device.limits, setting.tf32).schedule
    return [shape, *map(times.get, SCHEDULES), chosen, times[chosen] / min(times.values())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="names, or shapes such as 30-200-4:tanh:64")
    parser.add_argument("--tf32", action="store_true")
    arguments = parser.parse_args()
    rows = (row(shape, Setting(True, arguments.tf32)) for shape in arguments.shapes)
    header = ["Workload", *SCHEDULES, "Chosen", "Chosen / fastest"]
    print_table(f"Microseconds per step, {hardware(gpu=True)}", header, rows)
