from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

_Guarded = tuple[NDArray[Any], list[float] | None, tuple[float, float, float]]

def supported_isas() -> list[str]: ...
def supports_aes() -> bool: ...
def solve(
    u: float, v: float, dim: float, gap_sq: float, rate: float, sum_kl: float, power: float
) -> tuple[float, float, float, float, float, float]: ...
def chacha_block(key: Sequence[int], input: Sequence[int], rounds: int) -> list[int]: ...
def normals(
    count: int, *, key: Sequence[int] | None = ..., isa: str = ..., aes: bool = ...
) -> NDArray[Any]: ...
def class_statistics(
    gradients: NDArray[Any], labels: ArrayLike, *, isa: str = ...
) -> list[tuple[float, list[float], float]]: ...
def count_pairs(scores: ArrayLike, labels: ArrayLike) -> tuple[float, float]: ...
def sum_kl_noise(
    gradients: NDArray[Any],
    labels: ArrayLike,
    *,
    sum_kl: float,
    power_scale: float = ...,
    noise_floor: float,
    key: Sequence[int] | None = ...,
    memory: Sequence[float] | None = ...,
    isa: str = ...,
    threads: int = ...,
) -> _Guarded: ...
def max_norm_noise(
    gradients: NDArray[Any],
    labels: ArrayLike | None = ...,
    predictions: ArrayLike | None = ...,
    *,
    key: Sequence[int] | None = ...,
    memory: Sequence[float] | None = ...,
    isa: str = ...,
    threads: int = ...,
) -> _Guarded: ...
