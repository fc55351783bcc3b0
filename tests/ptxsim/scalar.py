"""Arithmetic, conversions, shuffles, and ordinary loads and stores."""

import operator

import numpy as np

from tests.ptxsim.machine import LANES, active
from tests.ptxsim.memory import Fault
from tests.ptxsim.parse import TYPES, UNSIGNED, instruction


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _double(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def _high(a, b):
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def _permute(a, b, select):
    both, result = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32), np.zeros(32, np.uint32)
    for place in range(4):
        choice = select >> 4 * place
        byte = (both >> (8 * (choice & 7)).astype(np.uint64)).astype(np.uint32) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _field(x, start, length):
    bits = 8 * x.itemsize
    return x << (bits - start - length).astype(x.dtype) >> (bits - length).astype(x.dtype)


ARITHMETIC = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _divide, "rem": np.fmod,
    "neg": operator.neg, "abs": np.abs, "min": np.fmin, "max": np.fmax,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "shl": lambda a, n: a << n.astype(a.dtype), "shr": lambda a, n: a >> n.astype(a.dtype),
    "mad": lambda a, b, c: a * b + c, "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "mul.wide": lambda a, b: _double(a) * b, "mad.wide": lambda a, b, c: _double(a) * b + c, "mul.hi": _high,
    "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "ex2": np.exp2, "lg2": np.log2,
    "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "copysign": lambda a, b: np.copysign(b, a),
    "selp": lambda a, b, p: np.where(p, a, b), "prmt": _permute, "bfe": _field, "cvta": lambda x: x,
    "shf.l": lambda a, b, n: b << (n & 31) | a >> 32 - (n & 31),
    "shf.r": lambda a, b, n: a >> (n & 31) | b << 32 - (n & 31),
    "bfi": lambda a, b, start, n: b & ~((1 << n) - 1 << start) | (a & (1 << n) - 1) << start,
}  # fmt: skip
HALVES = {
    "bf16": (from_bf16, to_bf16),
    "f16": (lambda x: x.view(np.float16).astype(np.float32), lambda x: x.astype(np.float16).view(np.uint16)),
}


@instruction(*ARITHMETIC)
def _arithmetic(kernel, step):
    name = ".".join(step.parts[:2]) if ".".join(step.parts[:2]) in ARITHMETIC else step.parts[0]
    function, kind = ARITHMETIC[name], step.types[-1]
    kinds = {"shl": [kind, "u32"], "shr": [kind, "u32"], "selp": [kind, kind, "pred"], "bfe": [kind, "u32", "u32"]}
    kinds["mad.wide"] = [kind, kind, kind[0] + str(16 * TYPES[kind].itemsize)]
    readers = list(map(kernel.reader, step.operands[1:], kinds.get(name, [kind] * 4)))
    write = kernel.writer(step.operands[0], kind == "pred")
    if "NaN" in step.parts:
        function = {"min": np.minimum, "max": np.maximum}[name]
    plain = function
    if kind.removesuffix("x2") in HALVES:
        widen, narrow = HALVES[kind.removesuffix("x2")]
        function = lambda *values: narrow(plain(*(widen(x.view(np.uint16)) for x in values))).view(TYPES[kind])  # noqa: E731
    elif "ftz" in step.parts:
        function = lambda *values: np.where(np.abs(y := plain(*values)) < 2.0**-126, y * 0, y)  # noqa: E731
    return lambda warp, lanes: write(warp, function(*[read(warp) for read in readers]), lanes)


@instruction("mov")
def _move(kernel, step):
    (target, source), kind = step.operands, step.types[0]
    if isinstance(target, list):
        read, writers = kernel.reader(source, kind), list(map(kernel.writer, target))
        part = UNSIGNED[TYPES[kind].itemsize // len(target)]

        def unpack(warp, lanes):
            for write, values in zip(writers, read(warp).view(part).reshape(32, -1).T.copy(), strict=True):
                write(warp, values, lanes)

        return unpack
    write = kernel.writer(target, kind == "pred")
    if isinstance(source, list):
        readers = [kernel.reader(name, f"b{8 * TYPES[kind].itemsize // len(source)}") for name in source]
        return lambda warp, lanes: write(
            warp, np.stack([r(warp) for r in readers], 1).view(TYPES[kind])[:, 0].copy(), lanes
        )
    read = kernel.reader(source, kind)
    return lambda warp, lanes: write(warp, read(warp), lanes)


@instruction("setp")
def _compare(kernel, step):
    test, kind = step.parts[1], step.types[-1]
    a, b = (kernel.reader(operand, kind) for operand in step.operands[1:3])
    write, widen = kernel.writer(step.operands[0], True), from_bf16 if kind == "bf16" else lambda x: x
    plain = getattr(operator, {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(test, test[:2]), None)

    def execute(warp, lanes):
        x, y = widen(a(warp)), widen(b(warp))
        result = plain(x, y) if plain else np.full(32, test == "num")
        if x.dtype.kind == "f":
            result = np.where(np.isnan(x) | np.isnan(y), test.endswith("u") or test == "nan", result)
        write(warp, result, lanes)

    return execute


@instruction("cvt")
def _convert(kernel, step):
    to, source = step.types
    readers, write = [kernel.reader(x, source) for x in step.operands[1:]], kernel.writer(step.operands[0])
    whole = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}.get(step.parts[1])

    def execute(warp, lanes):
        x = np.stack([read(warp) for read in reversed(readers)], 1).ravel() if len(readers) > 1 else readers[0](warp)
        x = from_bf16(x) if source == "bf16" else x
        x = whole(x) if whole else x
        if to.removesuffix("x2") in HALVES:
            x = HALVES[to.removesuffix("x2")][1](x).view(TYPES[to])
        elif TYPES[to].kind != "f" and (whole or "sat" in step.parts):
            x = np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(TYPES[to]).min, np.iinfo(TYPES[to]).max)
        write(warp, x.astype(TYPES[to]), lanes)

    return execute


@instruction("shfl")
def _shuffle(kernel, step):
    value, other, control = (kernel.reader(operand, "s32") for operand in step.operands[1:4])
    write, mode = kernel.writer(step.operands[0].split("|")[0]), step.parts[2]

    def execute(warp, lanes):
        b, fixed = other(warp) & 31, control(warp) >> 8 & 31
        source = {"bfly": LANES ^ b, "idx": LANES & fixed | b & ~fixed, "up": LANES - b, "down": LANES + b}[mode]
        write(warp, value(warp)[np.where((source >= 0) & (source < 32), source, LANES)], lanes)

    return execute


@instruction("redux")
def _reduce(kernel, step):
    value, members = kernel.reader(step.operands[1], step.types[0]), kernel.reader(step.operands[2], "u32")
    function = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or}
    reduce, write = function[step.parts[2]].reduce, kernel.writer(step.operands[0])

    def execute(warp, lanes):
        x = value(warp)
        write(warp, np.array([reduce(x[mask >> LANES & 1 == 1]) for mask in members(warp).tolist()], x.dtype), lanes)

    return execute


@instruction("elect")
def _elect(kernel, step):
    write = kernel.writer(step.operands[0].split("|")[1], True)
    return lambda warp, lanes: write(warp, active(lanes)[0] == LANES, lanes)


@instruction("ld.param")
def _parameter(kernel, step):
    number, write, kind = kernel.address(step.operands[1]), kernel.writer(step.operands[0]), TYPES[step.types[0]]

    def execute(warp, lanes):
        value = [*warp.program.parameters, 0, 0][number(warp)[0]]  # the last two point to scratch space
        write(warp, np.full(32, value % (1 << 8 * kind.itemsize), UNSIGNED[kind.itemsize]).view(kind), lanes)

    return execute


@instruction("ld", "st")
def _access(kernel, step):
    storing, shared, kind = step.parts[0] == "st", ".shared" in step.opcode, step.types[-1]
    where, names = step.operands[:2] if storing else step.operands[1::-1]
    names, size = names if isinstance(names, list) else [names], TYPES[kind].itemsize
    address = kernel.address(where, "u32" if shared else "u64")
    registers = [kernel.reader(name, f"b{8 * size}") if storing else kernel.writer(name) for name in names]

    def execute(warp, lanes):
        chosen, memory = active(lanes), warp.program.shared if shared else warp.program.memory
        addresses = address(warp)[chosen]
        words, index = memory.locate(addresses, size, len(names))
        if shared:
            memory.touch(addresses >> 4, storing)
        if storing:
            words[index] = np.stack([read(warp)[chosen] for read in registers], 1)
            return
        values = np.zeros((len(names), 32), words.dtype)
        values[:, chosen] = words[index].T
        for write, row in zip(registers, values.view(TYPES[kind]), strict=True):
            write(warp, row, lanes)

    return execute


@instruction("atom", "red")
def _atomic(kernel, step):
    kind, operands = step.types[-1], ["_", *step.operands] if step.parts[0] == "red" else step.operands
    write, address = kernel.writer(operands[0]), kernel.address(operands[1])
    readers = [kernel.reader(operand, kind) for operand in operands[2:]]
    functions = ARITHMETIC | {"exch": lambda old, new: new, "cas": lambda old, seen, new: new if old == seen else old}
    function = next(functions[part] for part in step.parts[1:] if part in functions)

    def execute(warp, lanes):
        words, index = warp.program.memory.locate(address(warp)[active(lanes)], TYPES[kind].itemsize)
        words, old = words.view(TYPES[kind]), np.zeros(32, TYPES[kind])
        for lane, at in zip(active(lanes), index[:, 0], strict=True):
            old[lane] = words[at]
            words[at] = function(old[lane], *(read(warp)[lane] for read in readers))
        write(warp, old, lanes)
        warp.spins += 1
        if warp.spins > 2000:
            raise Fault("it spins on a flag that no earlier program set")
        return lambda: True

    return execute
