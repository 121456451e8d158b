import numpy as np
import pytest
import torch
from matplotlib import pyplot

import difftopo as dt

STATES = torch.arange(12.0).reshape(4, 3).requires_grad_()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def path():
    return dt.navigate(
        lambda t, y, a, b: a - b * y,
        [0],
        [0, 1],
        lambda states: states[-1],
        start={"a": 0.5, "b": 3},
        bounds={"a": (0, 1), "b": (2, 6)},
        budget=20,
    )


def test_trajectory_in_space_in_the_plane_and_in_time():
    columns = STATES.detach().T
    np.testing.assert_array_equal(dt.plot.trajectory(STATES).lines[0].get_data_3d(), columns)
    flat = pyplot.figure().add_subplot()
    assert dt.plot.trajectory(STATES, ax=flat) is flat
    np.testing.assert_array_equal(flat.lines[0].get_data(), columns[:2])
    lines = dt.plot.trajectory(STATES, [0, 2, 4, 6], labels="xyz").lines
    np.testing.assert_array_equal(lines[2].get_data(), [[0, 2, 4, 6], columns[2]])
    assert lines[2].get_label() == "z"


def test_the_landscape_has_its_first_axis_across(path):
    ax = dt.plot.path(path, [[0, 1, 2], [3, 4, 5]])
    np.testing.assert_array_equal(ax.collections[0].get_array(), [[0, 3], [1, 4], [2, 5]])
    np.testing.assert_array_equal(ax.lines[0].get_data(), [path.points["a"], path.points["b"]])
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 1), (2, 6))
    ax.figure.canvas.draw()


def test_without_a_landscape_the_trials_show_the_loss(path):
    ax = dt.plot.path(path, parameters=["b", "a"])
    np.testing.assert_array_equal(ax.collections[0].get_array(), path.trial_losses)
    assert ax.get_xlabel() == "b"
    route = dt.plot.path(path, parameters=["a"]).lines[0]
    np.testing.assert_array_equal(route.get_data(), [path.points["a"], path.losses])


def test_failed_trials_and_forbidden_regions_are_shown():
    def measure(a, b):
        return [np.nan if a > 0.6 else -a]

    box = {"a": (0, 1), "b": (0, 1)}
    path = dt.navigation.navigate_black_box(
        measure, torch.sum, start={"a": 0.5, "b": 0}, bounds=box, budget=30
    )
    failed = path.trials["a"][path.trials["a"] > 0.6]
    for shown in (["a"], ["b", "a"]):
        ax = dt.plot.path(path, parameters=shown, forbidden=lambda a: a < 0.25)
        _, crosses, shade = ax.collections
        np.testing.assert_array_equal(crosses.get_offsets()[:, len(shown) - 1], failed)
        edge = shade.get_paths()[0].vertices[:, len(shown) - 1].max()
        assert edge == pytest.approx(0.25, abs=0.005)


def test_bad_input(path):
    with pytest.raises(ValueError, match="one trajectory"):
        dt.plot.trajectory(STATES[None])
    with pytest.raises(ValueError, match="t must have shape"):
        dt.plot.trajectory(STATES, [0, 1])
    with pytest.raises(ValueError, match="parameters"):
        dt.plot.path(path, parameters=["c"])
    with pytest.raises(ValueError, match="landscape"):
        dt.plot.path(path, [1, 2])
