import importlib
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot


@pytest.fixture
def experiment(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    monkeypatch.chdir(tmp_path)
    yield importlib.import_module
    pyplot.close("all")


def test_the_first_experiment_leads_both_systems_out_of_chaos(experiment, monkeypatch, capsys):
    script = experiment("navigate")
    monkeypatch.setattr(script, "GRID", 3)
    script.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines if "Lyapunov" in line] == ["chaotic", "regular"] * 2
    assert Path("figures/navigate.png").exists()


def test_the_study_tells_orbits_from_chaos_and_rest(experiment, monkeypatch, capsys):
    study = experiment("navigation_study")
    lorenz = study.SYSTEMS[1]
    assert [study.is_periodic(lorenz, {"rho": rho}) for rho in (10, 28, 350)] == [
        False,
        False,
        True,
    ]
    monkeypatch.setattr(sys, "argv", ["", "--starts", "1"])
    monkeypatch.setattr(study, "BUDGET", 5)
    study.main()
    assert capsys.readouterr().out.count(" / 1 ") == 8
