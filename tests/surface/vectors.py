from functools import partial

import torch

import difftopo as dt
from difftopo import vectors
from tests.surface.calls import Call
from tests.surface.losses import bars, on_diagrams

GRID = torch.linspace(0.03, 0.95, 7, dtype=torch.float64)
BOX = {"births": (-0.1, 0.9), "lifetimes": (0.0, 1.1)}
VALUES = {"values": (0.01, 0.98)}


def on_grid(function, *grids, visits=0, gradient=True, **options):
    return on_diagrams(lambda d: function(d, *grids, **options), visits=visits, gradient=gradient)


def on_its_device(layer):
    """The layer, with its state moved beside each input as `layer.to(device)` would."""

    def run(x, *inputs):
        state = dict(layer.named_parameters()) | dict(layer.named_buffers())
        moved = {name: value.detach().to(x.device) for name, value in state.items()}
        return torch.func.functional_call(layer, moved, inputs)

    return run


def of_layer(layer, visits=0, count=None):
    """With `count`, the layer takes that many diagrams in a tuple."""
    run = on_its_device(layer)
    if count:
        return Call(lambda *xs: run(xs[0], tuple(map(bars, xs))), [(6, 2)] * count, visits + count)
    return Call(lambda x: run(x, bars(x)), [(6, 2)], visits + 1)


CALLS = {
    "vectors.betti_curve": on_grid(vectors.betti_curve, GRID, gradient=False),
    "vectors.betti_curve/smooth": on_grid(vectors.betti_curve, GRID, softness=0.1),
    "vectors.euler_curve": on_diagrams(lambda *ds: vectors.euler_curve(ds, GRID, softness=0.1), 2),
    "vectors.landscape": on_grid(vectors.landscape, GRID, k=3, visits=1),
    "vectors.silhouette": on_grid(vectors.silhouette, GRID, power=2),
    "vectors.persistence_image": on_grid(vectors.persistence_image, GRID, GRID, sigma=0.2),
    "vectors.persistence_surface": on_grid(vectors.persistence_surface, GRID, GRID, sigma=0.2),
    "vectors.carlsson_coordinates": on_grid(vectors.carlsson_coordinates, visits=1),
    "vectors.tent_templates": on_grid(vectors.tent_templates, GRID, GRID),
    "vectors.polynomial_templates": on_grid(vectors.polynomial_templates, *BOX.values(), degree=3),
    "vectors.top_lifetimes": on_grid(vectors.top_lifetimes),
    "vectors.scale_space_kernel": on_diagrams(partial(vectors.scale_space_kernel, sigma=0.1), 2),
    "vectors.sliced_wasserstein_kernel": on_diagrams(
        partial(vectors.sliced_wasserstein_kernel, bandwidth=1), 2, visits=2
    ),
    "vectors.BettiCurve": of_layer(vectors.BettiCurve(6, **VALUES), visits=2),
    "vectors.EulerCurve": of_layer(vectors.EulerCurve(6, **VALUES), visits=4, count=2),
    "vectors.Landscape": of_layer(vectors.Landscape(6, **VALUES), visits=2),
    "vectors.Silhouette": of_layer(vectors.Silhouette(6, **VALUES), visits=1),
    "vectors.PersistenceImage": of_layer(vectors.PersistenceImage(4, **BOX), visits=2),
    "vectors.TentTemplates": of_layer(vectors.TentTemplates(4, **BOX), visits=1),
    "vectors.PolynomialTemplates": of_layer(vectors.PolynomialTemplates(2, **BOX), visits=1),
    "vectors.CarlssonCoordinates": of_layer(vectors.CarlssonCoordinates(), visits=1),
    "vectors.TopLifetimes": of_layer(vectors.TopLifetimes()),
    "vectors.PersLay": of_layer(vectors.PersLay(4, seed=0, **BOX)),
    "vectors.PersLay/max": of_layer(
        vectors.PersLay(4, transform="triangle", weight="grid", pooling="max", k=2, seed=0, **BOX)
    ),
}
_EVERY_KIND = on_its_device(
    vectors.Concatenated(
        vectors.BettiCurve(4, softness=0.1, **VALUES),
        vectors.Landscape(4, **VALUES),
        vectors.Silhouette(4, **VALUES),
        vectors.PersistenceImage(3, sigma=0.2, **BOX),
        vectors.TentTemplates(3, **BOX),
        vectors.PolynomialTemplates(2, **BOX),
        vectors.CarlssonCoordinates(),
        vectors.TopLifetimes(),
        vectors.PersLay(4, seed=0, **BOX),
        vectors.PersLay(4, transform="line", weight="grid", pooling="max", seed=0, **BOX),
    )
)
# Diagrams from a filtration have a number of bars that a compiler cannot know.
CALLS["vectors.Concatenated"] = Call(lambda x: _EVERY_KIND(x, dt.superlevel(x, 2) * 5), [(5, 6)], 9)
