"""From files to the items that need encoding: each file itself, or its pages or members."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

from fusedvit import media
from fusedvit.corpus.outcome import Empty, Failed, Report, Skipped
from fusedvit.corpus.sources import Source
from fusedvit.corpus.store import Order, Store
from fusedvit.errors import InputError

HASHERS = 2  # containers hashed ahead: few, since each should still be in the page cache when it is read again
NO_PICTURES = re.compile(r": it (holds no pictures$|has no image column)")


class Decoded(NamedTuple):
    order: Order
    prepared: media.Prepared


Task = Callable[[], Decoded | None]
"""Any thread may call it. None means that the item has been reported, as up to date or as failed."""


class Tasks:
    def __init__(self, store: Store, preprocessing: media.Preprocessing, pin: bool, report: Report) -> None:
        self._store, self._preprocessing, self._pin, self._report = store, preprocessing, pin, report

    def of(self, sources: Iterable[Source | Failed]) -> Generator[Task, None, None]:
        """A container is read here, from front to back. All work on any other file is left to its task."""
        for are_containers, run in groupby(self._found(sources), lambda source: source.may_be_container):
            if are_containers:
                with closing(media.prefetch(self._order, run, HASHERS)) as orders:
                    for order in filter(None, orders):
                        yield from self._members(order)
            else:
                yield from (partial(self._decode_file, source) for source in run)

    def _found(self, sources: Iterable[Source | Failed]) -> Iterator[Source]:
        for source in sources:
            if isinstance(source, Failed):
                self._report(source)
            else:
                yield source

    def _order(self, source: Source) -> Order | None:
        try:
            if order := self._store.order(source):
                return order
            self._report(Skipped())
        except (InputError, OSError) as error:
            self._report(Failed.of(source.path, error))
        return None

    def _members(self, whole: Order) -> Iterator[Task]:
        def is_done(number: int, name: str | None) -> bool:
            if name is None:  # the file itself, which is known to need encoding
                return False
            if number == 0:  # so the file can be opened
                self._store.drop_outdated(whole)
            if done := self._store.is_done(self._store.member_order(whole, number, name)):
                self._report(Skipped())
            return done

        try:
            for member in media.members(whole.source.path, skip=is_done):
                order = whole if member.name is None else self._store.member_order(whole, member.number, member.name)
                yield partial(self._decode, order, partial(member.prepare, self._preprocessing, pin=self._pin))
        except (InputError, OSError) as error:  # of the output folder: a fault in the file comes as a member
            self._report(Failed.of(whole.label, error))

    def _decode_file(self, source: Source) -> Decoded | None:
        if not (order := self._order(source)):
            return None
        prepare = media.prepare_video if source.is_video else media.prepare_image
        return self._decode(order, partial(prepare, source.path, self._preprocessing, pin=self._pin))

    def _decode(self, order: Order, prepare: Callable[[], media.Prepared]) -> Decoded | None:
        try:
            prepared = prepare()
        except InputError as error:
            # A table of labels or an archive of text is not a broken picture, unless it was asked for by name.
            is_empty = not order.source.is_given and NO_PICTURES.search(str(error))
            self._report(Empty() if is_empty else Failed.of(order.label, error))
            return None
        return Decoded(self._store.with_recipe(order, prepared), prepared)
