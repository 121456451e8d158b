"""The PersLay layer beside gudhi's, in float32, with the gradient in the times of its tents.

gudhi's needs TensorFlow, which is in no extra; `pip install tensorflow-cpu` adds these rows.
"""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import torch

import difftopo as dt
from benchmarks.harness import Row

FEATURES = 32


def rows() -> Iterator[Row]:
    if find_spec("tensorflow"):
        generator = torch.Generator().manual_seed(0)
        clouds = 2.5 * torch.rand(1000, 60, 2, generator=generator)
        images = torch.rand(1000, 28, 28, generator=generator)
        yield row("32 diagrams of 11 bars", dt.rips(clouds[:32])[1])
        yield row("1,000 diagrams of 11 bars", dt.rips(clouds)[1])
        yield row("1,000 diagrams of 135 bars", dt.sublevel(images, 2)[1])


def row(name: str, diagrams: dt.Diagram) -> Row:
    import tensorflow as tf
    from gudhi.tensorflow import perslay

    # With these ranges our tents span the values from 0 to 2, in units of 2.
    layer = dt.vectors.PersLay(FEATURES, transform="triangle", births=(0, 1), lifetimes=(0, 1))
    tents = perslay.TentPerslayPhi(2 * layer.times.detach().numpy())
    peer = perslay.Perslay(perslay.PowerPerslayWeight(0.5, 1.0), tents, tf.reduce_sum, tf.identity)
    pairs = np.concatenate([x.numpy() for x in diagrams])
    ragged = tf.RaggedTensor.from_row_lengths(pairs, diagrams.count.numpy())

    def ours() -> tuple[torch.Tensor, ...]:
        features = layer(diagrams)
        return features.detach(), *torch.autograd.grad(features.square().sum(), layer.times)

    @tf.function
    def by_gudhi(batch: tf.RaggedTensor) -> tuple[tf.Tensor, ...]:
        with tf.GradientTape() as tape:
            features = peer(batch)
            loss = tf.reduce_sum(features**2)
        return features, 2 * tape.gradient(loss, tents.samples)

    def check(found: tuple, expected: tuple) -> None:
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())

    return Row(f"PersLay and backward, {name}", ours, {"gudhi": lambda: by_gudhi(ragged)}, check)
