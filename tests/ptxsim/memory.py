"""Global memory is the tensors' own storage. Shared memory also tracks what may not be read yet."""

import ctypes
import gc

import numpy as np
import torch

from tests.ptxsim.parse import SHARED_BASE, UNSIGNED

FILLING, UNFENCED = 1, 2


class Fault(Exception):
    """What a GPU would hang on, or get wrong some of the time."""


class GlobalMemory:
    def __init__(self):
        self._regions = {}

    def add(self, tensor):
        storage = tensor.untyped_storage()
        self._regions[storage.data_ptr()] = storage
        return tensor.data_ptr()

    def _region(self, address):
        for search in (False, True):
            if search:  # the address came from a table, not from an argument
                for found in gc.get_objects():
                    if type(found) in (torch.Tensor, torch.nn.Parameter) and found.is_cpu:
                        self.add(found)
            for start, storage in self._regions.items():
                if start <= address < start + storage.nbytes():
                    return start, storage.nbytes()
        raise Fault(f"global address {address:#x} is in no tensor")

    def locate(self, addresses, size, count=1):
        """The storage as an array of `size`-byte words, and `[addresses, count]` indices into it."""
        start, length = self._region(int(addresses.min()))
        if addresses.max() + size * count > start + length:
            raise Fault(f"a global access runs {addresses.max() + size * count - start - length} bytes past a tensor")
        if (addresses % (size * count)).any():
            raise Fault("a misaligned global access")
        words = np.frombuffer((ctypes.c_char * (length // size * size)).from_address(start), UNSIGNED[size])
        return words, (addresses - start)[:, None] // size + np.arange(count)


class SharedMemory:
    """It starts as NaN in every floating type."""

    def __init__(self, size):
        self.end = SHARED_BASE + size
        self.bytes = np.full(-(-self.end // 16) * 16, 0xFF, np.uint8)
        self.state = np.zeros(len(self.bytes) // 16, np.uint8)  # for each 16 bytes

    def locate(self, addresses, size, count=1):
        if addresses.min() < SHARED_BASE or addresses.max() + size * count > self.end:
            raise Fault("an access outside shared memory")
        if (addresses % (size * count)).any():
            raise Fault("a misaligned shared access")
        return self.bytes.view(UNSIGNED[size]), addresses[:, None] // size + np.arange(count)

    def touch(self, chunks, writing=False):
        """For an ordinary load or store."""
        if (self.state[chunks] == FILLING).any():
            raise Fault("shared memory is used while a copy is still filling it")
        if writing:
            self.state[chunks] = UNFENCED

    def lend(self, chunks, user):
        """For an asynchronous reader. Call the result when it has finished."""
        if self.state[chunks].any():
            self.touch(chunks)
            raise Fault(f"{user} reads shared memory that was written with no fence_async_shared after it")
        rows = self.bytes.view(np.uint64).reshape(-1, 2)
        before = rows[chunks]

        def give_back():
            if (self.state[chunks] == FILLING).any() or not np.array_equal(rows[chunks], before):
                raise Fault(f"shared memory changed while {user} was reading it")

        return give_back


def swizzled(addresses, width):
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4 if width else addresses
