"""Large tensors on huge pages, which are used again.

Linux hands torch fresh memory 4 kB at a time, which on a CPU takes as long as most layers do. Huge pages come
about ten times faster, though in a virtual machine still slowly enough to be worth keeping.
"""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Below this many bytes, malloc usually has memory to reuse.
LARGE = 2**23
# About what a U-Net's pass over 128³ voxels needs.
MOST_SPARE_BYTES = 2**30

# Oldest first. Each of a deque's operations is atomic, so no finaliser has to take a lock.
_spare: deque[mmap.mmap] = deque()


def gets_huge_pages(like: Tensor, shape: Sequence[int]) -> bool:
    return like.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and math.prod(shape) * like.element_size() >= LARGE


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    if not gets_huge_pages(like, shape):
        return like.new_empty(shape)
    pages = _pages(math.prod(shape) * like.element_size())
    owner = np.frombuffer(pages, np.uint8)  # which lives for as long as the tensor's storage does
    weakref.finalize(owner, _keep, pages)
    return torch.frombuffer(owner, dtype=like.dtype).view(shape)


def new_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return new_empty(like, shape).zero_()


def new_features(like: Tensor) -> Tensor:
    """`empty_like`, for channels-last features."""
    # Autograd would not let a view be changed in place later.
    return new_empty(like, like.movedim(1, -1).shape).movedim(-1, 1).detach()


def _pages(size: int) -> mmap.mmap:
    for pages in _spare.copy():
        if len(pages) == size:
            with contextlib.suppress(ValueError):  # another thread took them
                _spare.remove(pages)
                return pages
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux can be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _keep(pages: mmap.mmap) -> None:
    _spare.append(pages)
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare.copy())) > MOST_SPARE_BYTES:
            _spare.popleft()
