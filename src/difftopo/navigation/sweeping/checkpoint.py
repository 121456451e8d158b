"""The finished chunks of a sweep, on disk."""

import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from difftopo._runtime.jit import Array

_FORMAT = 1
_RECHECKED, _RTOL = 32, 1e-5
_FEWEST_TRIES, _MOST_TRIES, _DEVIATIONS = 6, 48, 4  # for a feature that is random


class Chunk(NamedTuple):
    values: Array  # (successes, *feature shape)
    failed: Array  # (points,)


class Checkpoint:
    """A folder with `sweep.json`, which says what was swept, and a `chunk-<number>.npz` for each.

    Files appear whole or not at all, so a kill at any moment loses only unfinished work.
    """

    def __init__(self, folder: str | os.PathLike[str], inputs: Mapping[str, Array]) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._manifest = self._folder / "sweep.json"
        self._digests = {
            name: hashlib.sha256(x.astype("<f8").tobytes()).hexdigest()
            for name, x in inputs.items()
        }
        self._claimed = False
        if self._manifest.exists():
            self._claim()

    def _claim(self) -> None:
        """Not before there is a result, so that a first try with a mistake leaves no trace."""
        folder, manifest, digests = self._folder, self._manifest, self._digests
        if not manifest.exists():
            text = json.dumps({"format": _FORMAT, "inputs": digests}, indent=1)
            self._write(manifest, lambda file: file.write(text.encode()))
        try:
            stored = json.loads(manifest.read_bytes())
            version, earlier = stored["format"], dict(stored["inputs"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"checkpoint has a {manifest} that no sweep wrote") from error
        if version != _FORMAT:
            raise ValueError(f"checkpoint {folder} has format {version}; it needs a newer difftopo")
        if changed := {name for name, _ in earlier.items() ^ digests.items()}:
            raise ValueError(self._mismatch(f"it differs in {'; '.join(sorted(changed))}"))
        self._claimed = True

    def load(self, verify: Callable[[Array, Array], Chunk]) -> dict[int, Chunk]:
        """The stored chunks by number. `verify(chunks, offsets)` computes some points afresh."""
        chunks = {}
        for path in self._folder.glob("chunk-*.npz"):
            number = path.stem.removeprefix("chunk-")
            if number.isdecimal():  # not a copy that a file manager left
                chunks[int(number)] = _read(path)
        if chunks and not _reproduces(chunks, verify):
            raise ValueError(
                self._mismatch(
                    "a stored point now comes out differently, so f, its options or feature has "
                    "changed, or runs on another kind of machine"
                )
            )
        return chunks

    def save(self, index: int, chunk: Chunk) -> None:
        if not self._claimed:
            self._claim()
        path = self._folder / f"chunk-{index}.npz"
        self._write(path, lambda file: np.savez(file, values=chunk.values, failed=chunk.failed))

    def _mismatch(self, cause: str) -> str:
        return f"checkpoint {self._folder} holds another sweep: {cause}. Choose a new folder"

    def _write(self, path: Path, write: Callable[[BinaryIO], object]) -> None:
        partial = self._folder / f".{uuid.uuid4().hex}.partial"
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _reproduces(chunks: dict[int, Chunk], verify: Callable[[Array, Array], Chunk]) -> bool:
    """Code has no digest, so compare points scattered over all that is stored."""
    numbers = np.array(sorted(chunks))
    ends = np.cumsum([len(chunks[number].failed) for number in numbers])
    points = np.random.default_rng(0).choice(ends[-1], min(ends[-1], _RECHECKED), replace=False)
    owners = np.searchsorted(ends, points, side="right")
    offsets = points - np.append(0, ends)[owners]
    stored = [
        (chunks[number], offset) for number, offset in zip(numbers[owners], offsets, strict=True)
    ]
    values = np.array([x.values[(~x.failed[:at]).sum()] for x, at in stored if not x.failed[at]])
    failed, tries = [x.failed[at] for x, at in stored], []
    for _ in range(_MOST_TRIES):
        fresh = verify(numbers[owners], offsets)
        if fresh.failed.tolist() != failed or fresh.values.shape != values.shape:
            return False
        if np.allclose(values, fresh.values, rtol=_RTOL, atol=0, equal_nan=True):
            return True
        tries.append(fresh.values)
        if len(tries) >= _FEWEST_TRIES:  # a rare event may take more to show that it is random
            if all(np.array_equal(x, tries[0], equal_nan=True) for x in tries):
                return False
            if _within_scatter(values, np.array(tries)):
                return True
    return False


def _within_scatter(values: Array, tries: Array) -> bool:
    """A random feature never repeats, so it need only agree as well as it does with itself."""
    values, tries = (np.nan_to_num(x, posinf=0, neginf=0) for x in (values, tries))
    misses = np.square(values - tries.mean(0)).sum(0)
    scatter = tries.var(0, ddof=1).sum(0)
    allowed = _DEVIATIONS**2 * scatter + np.square(_RTOL * values).sum(0)
    return bool((misses <= allowed).all())


def _read(path: Path) -> Chunk:
    try:
        with np.load(path) as stored:
            return Chunk(stored["values"], stored["failed"])
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise ValueError(
            f"checkpoint has a damaged {path}; delete it to compute it again"
        ) from error
