"""Reading a `cuobjdump -sass` listing: the hot loop, and races with asynchronous wgmma."""

import collections
import re
from typing import NamedTuple

MATRIX = re.compile(r"HGMMA|HMMA|UTC\w*MMA")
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


def hot_loop(program: list[Instruction]) -> collections.Counter[str]:
    """The first innermost loop with matrix instructions, by family. In attention the redo's loop comes later."""
    for last in program:
        if (start := last.target) is not None and start < last.address:
            body = [step.family for step in program if start <= step.address <= last.address]
            if any(map(MATRIX.match, body)) and "EXIT" not in body:
                return collections.Counter(body)
    return collections.Counter()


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
