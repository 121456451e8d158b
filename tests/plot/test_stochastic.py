import numpy as np
import pytest
from matplotlib.figure import Figure

import difftopo as dt
from tests.signals.series_examples import noise


def test_the_counts_are_drawn_beside_the_law():
    found = dt.signals.excursion_test(noise(1000).cumsum())
    ax = dt.plot.excursions(found, ax=Figure().add_subplot())
    np.testing.assert_allclose(
        [line.get_ydata() for line in ax.lines], [found.expected, found.counts]
    )
    assert ax.get_title().startswith("diffusive\n")
    assert ax.get_title().endswith(f"evenness {found.evenness:.2f}")


@pytest.mark.parametrize(
    ("x", "message"), [(noise(2, 99), "one series"), (np.ones(99), "constant")]
)
def test_what_cannot_be_drawn(x, message):
    with pytest.raises(ValueError, match=message):
        dt.plot.excursions(dt.signals.excursion_test(x))


def test_the_bifurcation_plot_holds_betti_numbers_in_the_order_of_the_parameter():
    (peaks,) = dt.dynamics.density_diagrams([[4, 1, 3], [1, 4, 1]], 1)
    ax = dt.plot.homological_bifurcation(peaks, [5, 2], levels=4, ax=Figure().add_subplot())
    assert ax.collections[0].get_array().T.tolist() == [[1, 1, 1, 1], [1, 2, 2, 1]]
