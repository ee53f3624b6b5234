"""What the code generator needs to know about a processor."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from .lock import using_llvm

CACHE_LINE = 64


class Target(NamedTuple):
    """A processor, in LLVM's names."""

    triple: str
    cpu: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def has_masks(self) -> bool:
        """Whether loading and storing some lanes of a vector is as quick as all."""
        return self.has("avx512f")

    @property
    def has_fast_bfloat16(self) -> bool:
        """Whether its bfloat16 dot products beat float32. On Intel's cores with AMX they are slower."""
        return self.has("avx512bf16") and not self.has("amx-bf16")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def second_level_bytes(self) -> int:
        """The smallest L2 cache that processors of this kind have for each core."""
        return 2**20 if self.has("avx512f") else 2**19

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16


@functools.cache
def host() -> Target:
    """Describe the processor that this process runs on."""
    with using_llvm():
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # on some systems LLVM knows the processor only by name
            features = ""
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
