"""One program: its warps, their order, control flow and barriers."""

import collections

import numpy as np

from tests.ptxsim.memory import Fault, SharedMemory
from tests.ptxsim.parse import UNSIGNED, instruction

LANES = np.arange(32)
ALL = np.ones(32, bool)


def _unset(dtype):
    return collections.defaultdict(lambda: np.full(32, np.iinfo(dtype).max, dtype))


def first(values, lanes):
    return int(values[0 if lanes is None else lanes.argmax()])


def active(lanes):
    return LANES if lanes is None else LANES[lanes]


class Warp:
    def __init__(self, program, number, place, grid):
        self.program, self.number, self.pc = program, number, 0
        self.lanes, self.parked = None, {}  # None is all lanes; lanes on other paths wait by address
        self.registers = {width: _unset(dtype) for width, dtype in UNSIGNED.items()}
        self.flags = collections.defaultdict(lambda: ~ALL)
        self.special = {"%tid.x": LANES + 32 * number, "%laneid": LANES}
        for axis, at, size in zip("xyz", place, grid, strict=True):
            self.special |= {f"%ctaid.{axis}": np.full(32, at), f"%nctaid.{axis}": np.full(32, size)}
        self.groups = collections.defaultdict(lambda: [[]])  # by kind: what is in flight, the open group last
        self.budget, self.spins, self.ready = program.kernel.registers, 0, None

    def park(self, pc, lanes):
        self.parked[pc] = lanes | self.parked.get(pc, False)

    def _regroup(self, avoid=None):
        """Go on with the lanes that are furthest behind."""
        if self.pc is not None:
            self.park(self.pc, ALL if self.lanes is None else self.lanes)
        self.pc = min(self.parked, key=lambda pc: (pc == avoid, pc))
        self.lanes = self.parked.pop(self.pc)
        if self.lanes.all():
            self.lanes = None

    def run(self):
        """Until it must wait. `ready` then says when it may go on."""
        kernel = self.program.kernel
        while self.pc is not None or self.parked:
            if self.parked:
                self._regroup()
            guard, execute, together = kernel.built[self.pc] or kernel.build(self.pc)
            if together and self.parked:
                self._regroup(avoid=self.pc)
                guard, execute, together = kernel.built[self.pc] or kernel.build(self.pc)
            self.pc += 1
            lanes = self.lanes
            if guard:
                lanes = guard(self) if lanes is None else guard(self) & lanes
                if not (count := np.count_nonzero(lanes)):
                    continue
                lanes = None if count == 32 else lanes
            if ready := execute(self, lanes):
                self.ready = ready
                return

    def settle(self, kind, left):
        """Finish all but the last `left` closed groups."""
        groups = self.groups[kind]
        while len(groups) > left + 1:
            for finish in groups.pop(0):
                finish()

    def describe(self):
        step = self.program.kernel.instructions[(self.pc or 0) - 1]
        return f"warp {self.number} at {step.where} ({step.opcode})"


class Program:
    def __init__(self, kernel, parameters, memory, place, grid, shared_bytes, chance):
        self.kernel, self.parameters, self.memory, self.place, self.chance = kernel, parameters, memory, place, chance
        self.shared, self.mbarriers, self.copies = SharedMemory(shared_bytes), {}, []
        self.arrived, self.rounds, self.spare = collections.Counter(), collections.Counter(), [0] * 4
        self.warps = [Warp(self, number, place, grid) for number in range(kernel.threads // 32)]

    def run(self):
        eagerness = self.chance.choice([0, 0.1, 0.9])  # of copies to land before anyone waits for them
        while self.warps:
            runnable = [warp for warp in self.warps if warp.ready is None or warp.ready()]
            if self.copies and (not runnable or self.chance.random() < eagerness):
                self.copies.pop(self.chance.randrange(min(len(self.copies), 4)))()
                continue
            if not runnable:
                raise Fault(f"{self._name()} deadlocks: " + "; ".join(warp.describe() for warp in self.warps))
            warp = self.chance.choice(runnable)
            warp.ready = None
            try:
                warp.run()
                if warp.ready is None:
                    self.warps.remove(warp)
                    if any(warp.groups["store"]):
                        raise Fault("it exits with a bulk store in flight")
            except Fault as fault:
                raise Fault(f"{self._name()}, {warp.describe()}: {fault}") from None
        if self.copies:
            raise Fault(f"{self._name()} exits with a bulk load in flight")

    def _name(self):
        return f"{self.kernel.name}, program {self.place[0]}"


def _jump(warp, lanes, target):
    staying = None if lanes is None else ~lanes if warp.lanes is None else warp.lanes & ~lanes
    if staying is not None and staying.any():
        warp.park(warp.pc, staying)
        warp.lanes = lanes
    warp.pc = target


@instruction("bra", "ret", "exit")
def _branch(kernel, step):
    target = kernel.labels[step.operands[0]] if step.operands else None
    return lambda warp, lanes: _jump(warp, lanes, target)


@instruction("brx")
def _switch(kernel, step):
    index, table = kernel.reader(step.operands[0], "u32"), kernel.tables[step.operands[1]]
    return lambda warp, lanes: _jump(warp, lanes, kernel.labels[table[first(index(warp), lanes)]])


@instruction("bar", "barrier")
def _barrier(kernel, step):
    values = [kernel.reader(operand, "u32") for operand in step.operands]

    def execute(warp, lanes):
        program, (name, *threads) = warp.program, (first(value(warp), lanes) for value in values)
        now = program.rounds[name]
        program.arrived[name] += 32
        if program.arrived[name] >= (threads[0] if threads else 32 * len(program.warps)):
            program.arrived[name], program.rounds[name] = 0, now + 1
        return None if "arrive" in step.parts else lambda: program.rounds[name] > now

    return execute


@instruction("setmaxnreg")
def _set_registers(kernel, step):
    wanted = int(step.operands[0])

    def execute(warp, lanes):
        spare, quarter, more = warp.program.spare, warp.number % 4, wanted - warp.budget
        if more > spare[quarter]:
            warp.pc -= 1
            return lambda: more <= spare[quarter]
        spare[quarter] -= more
        warp.budget = wanted
        return None

    return execute


@instruction("bar.warp", "griddepcontrol", "fence", "membar", "wgmma.fence", "prefetch", "cp.async.bulk.prefetch")
def _nothing(kernel, step):
    return lambda warp, lanes: None


@instruction("trap")
def _trap(kernel, step):
    def execute(warp, lanes):
        raise Fault("it traps")

    return execute
