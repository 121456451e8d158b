"""Reading measured series, for the studies that share a form of file."""

import re
from pathlib import Path

import numpy as np

# What a spreadsheet writes in a cell without a value: #N/A, #NV, #DIV/0!, #NAME? and so on.
NO_VALUE = re.compile(r"#(N/[ADVa]|N[ABV]|GETTING_DATA|[¡¿]?[\w/]+[!?])([\s,;]|$)")
OVERFLOW = re.compile(r'"?#{3,}"?[\s,;]*')  # and in one that is too narrow


def read_series(path: Path, name: str = "") -> np.ndarray:
    """From text, an .npy file, or the array `name` of an .npz file."""
    if path.suffix == ".npz":
        values = np.load(path)[name]
    else:
        values = np.load(path) if path.suffix == ".npy" else np.array(numbers_in(path))
    if values.squeeze().ndim != 1 or values.size == 0:
        raise SystemExit(f"{path} must hold one series, but its shape is {values.shape}")
    if len(gaps := np.flatnonzero(~np.isfinite(values))):
        raise SystemExit(f"{path} has {values.flat[gaps[0]]} for its value number {gaps[0] + 1}")
    return values.squeeze().astype(float)


def numbers_in(path: Path) -> list[float]:
    """One column, or one row. NumPy would drop #N/A as a comment, and so close the gap."""
    rows = []
    for place, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        text, mark, comment = line.replace('"', "").partition("#")
        # Before the first number, a line of #### is a rule round a heading.
        missing = NO_VALUE.match(mark + comment) or (rows and OVERFLOW.fullmatch(line))
        try:
            row = [float(x) for x in (line if missing else text.strip().rstrip(",;")).split()]
            if row and rows and (len(row) > 1 or len(rows[0]) > 1):
                raise SystemExit(f"{path} must hold one series, but has a table at line {place}")
        except ValueError:
            raise SystemExit(
                f"{path} must be UTF-8 with numbers like 12.5, but line {place} is {line[:40]!r}"
            ) from None
        rows += [row] if row else []
    return [number for row in rows for number in row]


def read_bonn(folder: Path, sets: str) -> np.ndarray | None:
    """`(sets, segments, samples)` for some of the sets A to E, or None if they are not there."""
    if (archive := folder / "bonn.npz").exists():
        return np.stack([np.load(archive)[name] for name in sets])
    published = [folder / "ZONFS"["ABCDE".index(name)] for name in sets]
    files = [sorted(place.glob("*.[tT][xX][tT]")) for place in published]
    if not all(files):
        return None
    segments = [[read_series(path) for path in paths] for paths in files]
    if len({(len(found), len(x)) for found in segments for x in found}) > 1:
        raise SystemExit(f"the sets in {folder} must have as many segments, all of one length")
    return np.array(segments)
