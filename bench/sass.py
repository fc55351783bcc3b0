"""Reading a `cuobjdump -sass` listing: the hot loop, and races with asynchronous wgmma."""

import itertools
import re
from typing import NamedTuple

MATRIX = re.compile(r"HGMMA|HMMA|UTC\w*MMA")
LANDMARK = re.compile(r"H\w*MMA\.\w+|WARPGROUP\.DEPBAR|BAR\.\w+|SYNCS\.\w+|LDL|STL")
WRITES_NO_REGISTER = re.compile(r"ST|BAR|BRA|RED|UTMA|LDGSTS|WARPSYNC|NANOSLEEP")
WRITES_SECOND_OPERAND = re.compile(r"SHFL|LOP3|ATOM")  # when the first is a predicate


class Instruction(NamedTuple):
    address: int
    conditional: bool
    opcode: str
    operands: list[str]

    @property
    def target(self) -> int | None:
        found = re.search(r"0x([0-9a-f]+)$", self.operands[-1]) if self.opcode.startswith("BRA") else None
        return int(found[1], 16) if found else None

    @property
    def left_in_flight(self) -> int | None:
        """For a wait on wgmma, how many batches it leaves running."""
        return int(self.operands[1], 16) if self.opcode.startswith("WARPGROUP.DEPBAR") else None

    @property
    def family(self) -> str:
        if self.left_in_flight == 0:
            return "WARPGROUP.DRAIN"  # our own name
        parts = self.opcode.split(".")
        return ".".join(parts[: 2 if parts[0] in ("MUFU", "WARPGROUP") else 1])

    @property
    def written(self) -> frozenset[int]:
        opcode = self.opcode
        if WRITES_NO_REGISTER.match(opcode):
            return frozenset()
        if opcode.startswith("HGMMA"):
            return _registers(self.operands[0], int(opcode.split("x")[1]) // 2)
        count = (
            4 if re.search(r"\.128|LDSM.*\.4", opcode) else 2 if re.search(r"\.64|WIDE|LDSM.*\.2|CS2R", opcode) else 1
        )
        second = WRITES_SECOND_OPERAND.match(opcode) and self.operands[0].startswith("P")
        return _registers(self.operands[1 if second else 0], count)


def _registers(operand: str, count: int) -> frozenset[int]:
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()


def parse(listing: str) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ +)?([\w.]+)([^;]*);", listing)
    return [
        Instruction(int(at, 16), bool(guard), op, [x.strip() for x in rest.split(",")]) for at, guard, op, rest in lines
    ]


def matrix_loops(program: list[Instruction]) -> list[list[Instruction]]:
    """The innermost loops with matrix instructions, in order of address."""
    jumps = [(step.target, step.address) for step in program if step.target is not None and step.target < step.address]
    bodies = [[step for step in program if start <= step.address <= end] for start, end in jumps]
    loops = [
        body
        for body in bodies
        if any(MATRIX.match(step.opcode) for step in body) and all(step.opcode != "EXIT" for step in body)
    ]
    spans = [(loop[0].address, loop[-1].address) for loop in loops]
    nested = [any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans) for a, b in spans]
    return [loop for loop, outer in zip(loops, nested, strict=True) if not outer]


def outline(loop: list[Instruction]) -> str:
    """The order of a loop's products, waits, barriers and spills."""
    marks = (found[0] for step in loop if (found := LANDMARK.match(step.opcode)))
    return " ".join(f"{name}*{len(list(run))}" for name, run in itertools.groupby(marks))


def races(program: list[Instruction]) -> int:
    """How many instructions can overwrite a register that a wgmma in flight still uses, on any path.

    Triton 3.6 to 3.8 can leave a wgmma in flight across a loop's end while ptxas reuses its register operand. The
    result is then wrong only some of the time, so no test on a GPU is sure to show it.
    """
    index = {step.address: number for number, step in enumerate(program)}
    written = [step.written for step in program]
    nothing: frozenset[int] = frozenset()
    pending: list[tuple[int, tuple[frozenset[int], ...], frozenset[int]]] = [(0, (), nothing)]
    seen, found = set(), set()
    while pending:
        state = pending.pop()
        number, batches, open_batch = state
        if state in seen or number == len(program):
            continue
        seen.add(state)
        step = program[number]
        if step.opcode.startswith("HGMMA"):
            open_batch |= written[number] | _registers(step.operands[1], 4)
            if "gsb0" in step.operands[-1]:  # closes a batch. Keeping the last few bounds the search
                batches, open_batch = (*batches[-5:], open_batch), nothing
        elif (left := step.left_in_flight) is not None:
            batches = batches[-left:] if left else ()
        elif any(written[number] & batch for batch in (*batches, open_batch)):
            found.add(number)
        if step.target is not None:
            pending.append((index[step.target], batches, open_batch))
        leaves = step.opcode == "EXIT" or (step.target is not None and len(step.operands) == 1)
        if step.conditional or not leaves:
            pending.append((number + 1, batches, open_batch))
    return len(found)
