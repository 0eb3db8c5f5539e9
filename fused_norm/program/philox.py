"""Philox4x32-10, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011), in plain PyTorch."""

import torch
from torch import Tensor

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
DRAWS = 8  # of 16 bits, for each counter
LEVELS = 2**16


def draws(seed: Tensor, count: int) -> Tensor:
    """Numbers below `LEVELS`, from a key in int64."""
    counters = torch.arange(-(-count // DRAWS), device=seed.device)
    keys, words = _halves(seed), [*_halves(counters), *[torch.zeros_like(counters)] * 2]
    for _ in range(ROUNDS):
        first, second = (_halves(word * each) for word, each in zip(words[::2], MULTIPLIERS, strict=True))
        words = [second[1] ^ words[1] ^ keys[0], second[0], first[1] ^ words[3] ^ keys[1], first[0]]
        keys = [_halves(each + step)[0] for each, step in zip(keys, KEY_STEPS, strict=True)]
    return torch.stack([each for word in words for each in (word % LEVELS, word // LEVELS)], 1).flatten()[:count]


def _halves(number: Tensor) -> list[Tensor]:
    return [number & 0xFFFFFFFF, number >> 32 & 0xFFFFFFFF]
