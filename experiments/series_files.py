"""Reading measured series, for the studies that share a form of file."""

from pathlib import Path

import numpy as np


def read_series(path: Path, name: str = "") -> np.ndarray:
    """From text with a number on each line, an .npy file, or the array `name` of an .npz file."""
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
    """Comments start with "# ". NumPy would also drop a spreadsheet's #N/A, and close the gap."""
    numbers = []
    for place, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if text := line.partition("# ")[0].strip():
            try:
                numbers.append(float(text.rstrip(",;").strip('"')))
            except ValueError:
                raise SystemExit(
                    f"{path} must be UTF-8 with one number like 12.5 on each line, "
                    f"but line {place} is {text[:40]!r}"
                ) from None
    return numbers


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
