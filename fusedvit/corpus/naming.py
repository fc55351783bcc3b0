"""From an input's relative name to its output's. Different inputs get different outputs."""

import hashlib
import os
import re

SUFFIX = ".safetensors"
ITEMS_SUFFIX = ".items"
MEMBER = re.compile(r"(page-\d{5}|\d{8}-.*)\.safetensors")
RECIPE = ".fusedvit-recipe.json"
MAX_STEM = 255 - len(SUFFIX)  # file systems allow 255 bytes
MAX_HINT = 200  # bytes of a member's name in its output's


def output_name(name: str) -> str:
    """`a/b.jpg` becomes `a/b.jpg.safetensors`. The extension stays, so `b.jpg` and `b.png` do not meet."""
    return _fitted(name) + SUFFIX


def items_name(name: str) -> str:
    """The folder for a file's pages or members. It has a suffix so that it can stand beside the file itself."""
    return _fitted(name) + ITEMS_SUFFIX


def member_name(number: int, name: str) -> str:
    """The number alone makes these differ and sort. Of the name, which is anyone's text, only a hint is kept."""
    if name == f"page {number + 1}":
        return f"page-{number + 1:05}{SUFFIX}"
    hint = re.sub(r"[^\w.-]+", "_", name[-MAX_HINT:]).encode()[-MAX_HINT:].decode(errors="ignore")
    return f"{number:08}-{hint}{SUFFIX}"


def _fitted(name: str) -> str:
    folder, stem = os.path.split(name)
    raw = os.fsencode(stem)
    if len(raw) >= MAX_STEM:
        # Exactly MAX_STEM bytes, which no name that is kept whole has.
        digest = hashlib.sha256(raw).hexdigest()[:32].encode()
        room = MAX_STEM - len(digest)
        start = raw[: room - 1].decode(errors="ignore").encode()  # whole characters only
        stem = os.fsdecode(start.ljust(room, b"~") + digest)
    return os.path.join(folder, stem)


def as_text(name: str) -> str:
    """A path may be any bytes, but a header must be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
