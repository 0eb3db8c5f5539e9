"""What a RoPE kernel computes (`RopeSpec`), and how its threads divide a head."""

import math
from dataclasses import dataclass

import torch

from fused_norm.kernels.units import FULL_ALIGNMENT, WARP

HEADS_PER_THREAD = 2  # they share the loads of the tables and the weight
_NARROWEST = 16  # then no tensor that fits in memory has 2^32 heads


@dataclass(frozen=True)
class Rotation:
    """Turns pairs of a head's first `columns`: neighbours if `interleaved`, or else half of them apart."""

    columns: int
    interleaved: bool = False
    has_angle_per_pair: bool = False  # in the tables, which otherwise have an entry for each column


@dataclass(frozen=True)
class RopeSpec:
    width: int
    rotation: Rotation
    x: torch.dtype
    y: torch.dtype
    tables: torch.dtype
    weight: torch.dtype | None = None
    count: int = 1  # of tensors
    eps_is_floor: bool = False
    save_rstd: bool = False
    normalises: bool = True
    positions: str | None = None  # their dtype, where the second tensor goes to a cache, and the third as it is

    @property
    def vector(self) -> int:
        """A thread has two in each head, which are partners in a half-split rotation."""
        return math.gcd(FULL_ALIGNMENT, self.rotation.columns // 2, self.width // 2)

    @property
    def table_vector(self) -> int:
        return self.vector // 2 if self.rotation.interleaved and self.rotation.has_angle_per_pair else self.vector

    @property
    def busy_lanes(self) -> int:
        return self.width // 2 // self.vector

    @property
    def lanes(self) -> int:
        return 1 << (self.busy_lanes - 1).bit_length()


def exceeded_rope_limit(spec: RopeSpec) -> str | None:
    if spec.width % 4 or spec.rotation.columns % 4:
        return f"RoPE turns {spec.rotation.columns} of {spec.width} columns, and the kernel needs multiples of 4"
    if spec.width < _NARROWEST or spec.lanes > WARP:
        return f"its heads are {spec.width} wide, and the RoPE kernel takes {_NARROWEST} to {2 * WARP * spec.vector}"
    return None
