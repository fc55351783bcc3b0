"""Asynchronous copies, and the mbarriers that count them."""

import functools

import numpy as np

from tests.ptxsim.machine import active, first
from tests.ptxsim.memory import FILLING, UNFENCED, Fault, swizzled
from tests.ptxsim.parse import instruction


class TensorMap:
    """Its dimensions go outermost first, as in Triton."""

    def __init__(self, descriptor, compiled):
        self.base, self.shape, self.strides = descriptor.base.data_ptr(), descriptor.shape, descriptor.strides
        self.box, self.size = compiled["block_size"], compiled["elem_size"]
        self.swizzle = (0, 32, 64, 128)[compiled["swizzle"]]
        if max(self.box) > 256 or any(s * self.size % 16 or s * self.size >> 40 for s in self.strides[:-1]):
            raise Fault(f"the driver would refuse a tensor map with box {self.box} and strides {self.strides}")

    def elements(self, corner, shared_address):
        """For each element of the box: whether it is inside the tensor, its global address, and its shared one."""
        if shared_address % max(128, 8 * self.swizzle) or corner[-1] * self.size % 16:
            raise Fault("a misaligned bulk copy")
        indices = np.ix_(*(start + np.arange(count) for start, count in zip(corner, self.box, strict=True)))
        inside = functools.reduce(
            np.logical_and, ((i >= 0) & (i < n) for i, n in zip(indices, self.shape, strict=True))
        )
        addresses = self.base + sum(i * (stride * self.size) for i, stride in zip(indices, self.strides, strict=True))
        return (
            inside.ravel(),
            addresses.ravel(),
            swizzled(shared_address + self.size * np.arange(inside.size), self.swizzle),
        )


class Mbarrier:
    def __init__(self, count):
        self.count, self.pending, self.bytes, self.phase = count, count, 0, 0

    def update(self, arrivals, size):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + size
        if self.pending < 0:
            raise Fault("more arrivals than the mbarrier counts")
        if not self.pending and not self.bytes:
            self.pending, self.phase = self.count, self.phase ^ 1


def _mbarrier(warp, address):
    if address not in warp.program.mbarriers:
        raise Fault("an mbarrier is used before it is initialised")
    return warp.program.mbarriers[address]


@instruction("mbarrier")
def _mbarrier_step(kernel, step):
    verb, at = step.parts[1], next(i for i, operand in enumerate(step.operands) if isinstance(operand, list))
    address = kernel.address(step.operands[at], "u32")
    value = kernel.reader(step.operands[at + 1] if len(step.operands) > at + 1 else "1", "u32")

    def execute(warp, lanes):
        if verb == "try_wait":
            barrier, parity = _mbarrier(warp, first(address(warp), lanes)), first(value(warp), lanes) & 1
            kernel.writer(step.operands[0], True)(warp, np.ones(32, bool), lanes)
            return lambda: barrier.phase != parity
        for lane in active(lanes):
            where, number = int(address(warp)[lane]), int(value(warp)[lane])
            if verb == "init":
                warp.program.mbarriers[where] = Mbarrier(number)
            elif verb == "inval":
                warp.program.mbarriers.pop(where, None)
            elif "expect_tx" in step.parts:
                _mbarrier(warp, where).update(verb == "arrive", number)
            else:
                _mbarrier(warp, where).update(number, 0)
        return lambda: True  # let others see it at once

    return execute


@instruction("cp.async.bulk.tensor")
def _bulk(kernel, step):
    loading = step.parts[5].startswith("shared")
    buffer, (descriptor, corner) = step.operands[:2] if loading else step.operands[1::-1]
    buffer, descriptor = kernel.address(buffer, "u32"), kernel.reader(descriptor, "u64")
    corner = [kernel.reader(coordinate, "s32") for coordinate in reversed(corner)]
    barrier = loading and kernel.address(step.operands[2], "u32")

    def execute(warp, lanes):
        program = warp.program
        for lane in active(lanes):
            tensor = program.parameters[int(descriptor(warp)[lane])]
            inside, there, here = tensor.elements([int(c(warp)[lane]) for c in corner], int(buffer(warp)[lane]))
            (near, spots), chunks = program.shared.locate(here, tensor.size), here[:: 16 // tensor.size] >> 4
            far, index = program.memory.locate(there[inside], tensor.size) if inside.any() else (near, spots[:0])
            if not loading:
                warp.groups["store"][-1].append(program.shared.lend(chunks, "a bulk store"))
                far[index] = near[spots[inside]]
                continue
            program.shared.touch(chunks)
            program.shared.state[chunks] = FILLING
            near[spots] = 0
            near[spots[inside]] = far[index]
            program.copies.append(
                functools.partial(_land, program.shared, chunks, _mbarrier(warp, int(barrier(warp)[lane])))
            )

    return execute


def _land(shared, chunks, barrier):
    shared.state[chunks] = 0
    barrier.update(0, -16 * len(chunks))


@instruction("cp.async.ca", "cp.async.cg")
def _copy(kernel, step):
    target, source, size = (
        kernel.address(step.operands[0], "u32"),
        kernel.address(step.operands[1]),
        int(step.operands[2], 0),
    )
    taken = kernel.reader(step.operands[3] if len(step.operands) > 3 else str(size), "u32")

    def execute(warp, lanes):
        chosen, shared = active(lanes), warp.program.shared
        near, spots = shared.locate(target(warp)[chosen], 4, size // 4)
        values, real = np.zeros(spots.shape, np.uint32), taken(warp)[chosen] > 0
        if real.any():
            far, index = warp.program.memory.locate(source(warp)[chosen][real], 4, size // 4)
            values[real] = far[index]
        near[spots] = 0xFFFFFFFF

        def land():
            near[spots], shared.state[spots[:, 0] >> 2] = values, 0

        warp.groups["copy"][-1].append(land)

    return execute


GROUPS = {"cp.async.bulk": "store", "cp.async": "copy", "wgmma": "product"}


@instruction(*(f"{name}.commit_group" for name in GROUPS))
def _commit(kernel, step):
    kind = GROUPS[step.opcode.split(".commit")[0]]
    return lambda warp, lanes: warp.groups[kind].append([])


@instruction(*(f"{name}.wait_group" for name in GROUPS))
def _wait(kernel, step):
    kind, left = GROUPS[step.opcode.split(".wait")[0]], int(step.operands[0], 0)

    def execute(warp, lanes):
        """Others run first, so that they have their chance to change what is being read."""
        if any(warp.groups[kind][: -left - 1]) and not warp.groups.pop("waited", None):
            warp.groups["waited"], warp.pc = True, warp.pc - 1
            return lambda: True
        return warp.settle(kind, left)

    return execute


@instruction("fence.proxy.async")
def _fence(kernel, step):
    def execute(warp, lanes):
        state = warp.program.shared.state
        state[state == UNFENCED] = 0

    return execute
