"""Kernels whose candidates for vision attention go wrong in each way that a real one can."""

import ctypes
import time
from functools import partial

import torch

from shardgen.kernels.portable import Kernels


def sound(*arguments, seconds=0):
    time.sleep(seconds)
    return Kernels().attend_pictures(*arguments)


def raising(error, *_):
    raise error


BEHAVIOURS = {
    "slow": partial(sound, seconds=0.05),
    "sound": sound,
    "wrong": lambda q, k, v, *_: v,
    "raises": partial(raising, SyntaxError("ptxas failed")),
    "crashes": lambda *_: ctypes.string_at(0),
    "hangs": partial(sound, seconds=3600),
    "too large": partial(raising, torch.OutOfMemoryError("injected")),
}


class Faulty(Kernels):
    def __init__(self, *names):
        super().__init__()
        self.offered = names

    def candidates(self):
        return {"vision_attention": {name: BEHAVIOURS[name] for name in self.offered}}
