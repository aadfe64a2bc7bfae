"""A run that saves itself as it goes, and takes up its own file again."""

import dataclasses
import hashlib
import json
from contextlib import AbstractContextManager
from typing import Any

from fcs.engine.record import Record
from fcs.errors import FcsValueError
from fcs.io import runs
from fcs.io.archive import Shelf
from fcs.io.atomic import writable
from fcs.io.likeness import Likeness
from fcs.io.locks import exclusive
from fcs.io.values import Encoder


class Checkpoint:
    """The file of the run that starts as `fresh`; `arguments` are those that it does not hold."""

    def __init__(self, path: Any, fresh: Record, arguments: list[Any]) -> None:
        self._path, self._fresh = writable(path, "checkpoint"), fresh
        self._identity = {
            "data": _digest(lambda shelf: runs.described_data(fresh.data, Encoder(shelf))),
            "arguments": _digest(
                lambda shelf: Encoder(shelf, Likeness())([vars(fresh.settings), *arguments])
            ),
        }

    def locked(self) -> AbstractContextManager[None]:
        """Keep other runs from the file, from before `found` until the last `save`."""
        return exclusive(self._path)

    def found(self, most: int) -> Record | None:
        """Return the run as far as it got, unless there is no file; it may have `most` sweeps."""
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        try:
            record, manifest = runs.read(self._path)
        except FcsValueError as error:
            raise FcsValueError(f"The checkpoint is left as it is: {error}") from None
        if why := self._mismatch(manifest, most):
            raise FcsValueError(
                f"The checkpoint {str(self._path)!r} {why}, so it is neither resumed nor "
                "overwritten. Delete it, or give another name; fcs.load opens it as it is."
            )
        fresh = self._fresh
        own = {name: getattr(fresh, name) for name in ("data", "settings", "outline", "flavour")}
        return dataclasses.replace(record, **own)

    def _mismatch(self, manifest: dict[str, Any], most: int) -> str:
        if "checkpoint" not in manifest:
            return "was written by Mids.save"
        if manifest["fcs"] != runs.release():
            return f"is from fcs {manifest['fcs']}"
        for name, digest in self._identity.items():
            if manifest["checkpoint"].get(name) != digest:
                return f"belongs to a run with other {name}"
        if manifest["iteration"] > most:
            return f"has run {manifest['iteration']} iterations, which is more than maxit"
        return "lacks a method's state" if None in manifest["state"] else ""

    def save(self, record: Record) -> None:
        runs.save(record, self._path, checkpoint=self._identity)


def _digest(describe: Any) -> str:
    digest = hashlib.sha256()
    shelf = Shelf(digest.update)
    digest.update(json.dumps([describe(shelf), shelf.shapes]).encode())
    return digest.hexdigest()
