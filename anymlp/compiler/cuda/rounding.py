"""Gives each matmul of a plan the operands that its precision and the device allow."""

from dataclasses import replace

from ..kernels import Matmul, Plan


def exact(plan: Plan) -> Plan:
    """Let no matmul round, for a device without tensor cores for it."""
    kernels = (replace(k, precision=None) if isinstance(k, Matmul) else k for k in plan.kernels)
    return plan._replace(kernels=tuple(kernels))
