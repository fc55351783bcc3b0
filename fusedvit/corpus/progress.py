"""Counts outcomes, and shows them on standard error as they come."""

import sys
import threading
import time

from tqdm import tqdm

from fusedvit.corpus.outcome import Empty, Encoded, Failed, Outcome, Waited
from fusedvit.corpus.waits import Waits

LOG_SECONDS = 30  # between lines of progress, when standard error is not a terminal


def printable(text: str) -> str:
    """Escape what a file's name could do to a terminal or to a log of one line per failure."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Progress:
    """A `Report` for any number of threads. It counts files, pages and members alike.

    Rates count encoded items only, from when it is made.
    """

    def __init__(self, total: int, is_exact: bool) -> None:
        self.encoded = self.skipped = self.failed = self.empty = self.first_frames = self.patches = 0
        self._total, self._start, self._logged = f"{'' if is_exact else 'about '}{total:,}", time.monotonic(), 0.0
        self._unit = "file" if is_exact else "item"
        self.waits = Waits()
        self._lock = threading.Lock()
        self._bar = tqdm(total=total, unit=self._unit, miniters=1, leave=False, disable=None)  # on a terminal only

    def __call__(self, outcome: Outcome) -> None:
        with self._lock:
            if isinstance(outcome, Waited):
                for stage, seconds in outcome.seconds.items():
                    self.waits.seconds[stage] += seconds
                return
            if isinstance(outcome, Encoded):
                self.encoded += 1
                self.patches += outcome.patches
                self.first_frames += outcome.is_first_frame
                self._bar.set_postfix_str(f"{self.patches / self._seconds():,.0f} patches/s", refresh=False)
            elif isinstance(outcome, Failed):
                self.failed += 1
                tqdm.write(f"Failed: {printable(str(outcome))}", sys.stderr)
            elif isinstance(outcome, Empty):
                self.empty += 1
            else:
                self.skipped += 1
            self._bar.update()
            if self._bar.disable and self._seconds() >= self._logged + LOG_SECONDS:
                self._logged = self._seconds()
                tqdm.write(f"{self.encoded + self.skipped + self.failed:,} of {self._total}: {self}", sys.stderr)

    def close(self) -> None:
        self._bar.close()

    def __str__(self) -> str:
        seconds = self._seconds()
        counts = f"{self.encoded:,} encoded, {self.skipped:,} up to date, {self.failed:,} failed in {seconds:,.1f} s"
        rates = f" ({self.encoded / seconds:,.1f} {self._unit}s/s, {self.patches / seconds:,.0f} patches/s)"
        return counts + rates if self.encoded else counts

    def _seconds(self) -> float:
        return max(time.monotonic() - self._start, 1e-9)
