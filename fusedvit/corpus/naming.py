"""From an input's relative name to its output's. Different inputs get different outputs."""

import hashlib
import os

SUFFIX = ".safetensors"
RECIPE = ".fusedvit-recipe.json"
MAX_STEM = 255 - len(SUFFIX)  # file systems allow 255 bytes


def output_name(name: str) -> str:
    """`a/b.jpg` becomes `a/b.jpg.safetensors`. The extension stays, so `b.jpg` and `b.png` do not meet."""
    folder, stem = os.path.split(name)
    raw = os.fsencode(stem)
    if len(raw) >= MAX_STEM:
        # Exactly MAX_STEM bytes, which no name that is kept whole has.
        digest = hashlib.sha256(raw).hexdigest()[:32].encode()
        room = MAX_STEM - len(digest)
        start = raw[: room - 1].decode(errors="ignore").encode()  # whole characters only
        stem = os.fsdecode(start.ljust(room, b"~") + digest)
    return os.path.join(folder, stem + SUFFIX)


def as_text(name: str) -> str:
    """A path may be any bytes, but a header must be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
