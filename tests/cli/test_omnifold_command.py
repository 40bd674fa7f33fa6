from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import uproot
from numpy.testing import assert_allclose

import hepunfold as hu
from tests.cases.omnifold import QUADRATIC_CLASSIFIER

CONFIG = """\
method: {omnifold: {iterations: 1, bootstraps: 4}}
response:
  files: mc.root
  measured: {x: reco}
  truth: {x: gen}
  observables: {y: hidden}
  measured_cut: reco > -1
  truth_cut: gen > -1
  weight: w
data: {files: data.root, values: {x: reco}, cut: reco > -1}
background:
  top: {files: mc.root, values: {x: hidden}, cut: hidden > -1, scale: 0.1}
systematics:
  offset:
    response:
      up: {measured: {x: reco + 0.1}, measured_cut: reco + 0.1 > -1}
      down: {measured: {x: reco - 0.1}, measured_cut: reco - 0.1 > -1}
  generator: {response: {files: data.root}, group: model}
  top shape: {background: {weight: w}}
  rates: {scale: {signal: 2%, top: 10%}}
  pdf: {combine: replicas, response: {weight: 'w + 0.1 * {1..3} * abs(gen)'}}
spectra:
  hidden:
    binning: {y: [-1, 0, 2]}
    result: {normalize: true}
    outputs: {result: y.root, csv: y.csv}
studies:
  slope: {reweight: 1 + 0.1 * tanh(gen)}
outputs: {weights: weights.root, unfolded: unfolded.root}
"""


@pytest.fixture
def trees(tmp_path, monkeypatch):
    """The branches of mc.root and data.root. A fast classifier replaces the networks."""
    monkeypatch.setattr(
        hu.OmniFold,
        "__init__",
        partialmethod(hu.OmniFold.__init__, classifier=QUADRATIC_CLASSIFIER),
    )
    rng, branches_by_name = np.random.default_rng(0), {}
    for name in ("mc", "data"):
        gen = rng.normal(size=2000)
        branches = {"gen": gen, "reco": rng.normal(gen, 0.3), "hidden": rng.normal(gen, 0.5)}
        branches_by_name[name] = branches = branches | {"w": rng.uniform(0.5, 1.5, len(gen))}
        with uproot.recreate(tmp_path / f"{name}.root") as file:
            file.mktree("events", branches)
    return branches_by_name


@pytest.mark.slow
def test_yaml_matches_python_interface(trees, run_command):
    Path("analysis.yaml").write_text(CONFIG)
    assert "passed  slope" in run_command("run", "analysis.yaml")

    def select_events(branches, offset=0.0):
        reco, gen = branches["reco"] + offset, branches["gen"]
        rows = (reco > -1) | (gen > -1)
        levels = ({"x": np.where(x > -1, x, np.nan)[rows]} for x in (reco, gen))
        return *levels, branches["w"][rows], {"y": branches["hidden"][rows]}

    mc, data = trees.values()
    *simulation, observables = select_events(mc)
    is_top = mc["hidden"] > -1
    offsets = [hu.EventSample(*select_events(mc, offset)) for offset in (0.1, -0.1)]
    omnifold = hu.OmniFold(
        *simulation,
        iterations=1,
        bootstraps=4,
        observables=observables,
        background={"top": hu.EventSample(mc["hidden"][is_top], weight=0.1)},
        systematics=[
            hu.Systematic("offset", response=offsets),
            hu.Systematic("generator", response=hu.EventSample(*select_events(data))),
            hu.Systematic("top shape", background=hu.EventSample(weight=0.1 * mc["w"][is_top])),
            hu.Systematic("rates", scale={"signal": 0.02, "top": 0.1}),
        ],
    )
    expected = omnifold.unfold(data["reco"][data["reco"] > -1]).result([-1, 0, 2], "y").normalized()
    result = hu.load("y.root")
    assert_allclose(result.values, expected.values)
    for name, cov in expected.uncertainties.items():
        assert_allclose(result.uncertainties[name], cov, err_msg=name)
    assert result.group_of["generator"] == "model"
    assert_allclose(hu.load("unfolded.root").result([-1, 0, 2], "y").normalized().cov, result.cov)
    tree = uproot.open("weights.root:events")
    assert "weight_pdf_2" in tree
    assert set(tree["sample"].array(library="np")) == {0, 1}  # only the generator has other events


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("y: [-1", "z: [-1", "line 24, spectra.hidden.binning.z: Unknown observable 'z'"),
        ("iterations: 1", "tau: 1", "Unknown option of omnifold 'tau'"),
        ("{x: reco + 0.1}", "{z: reco + 0.1}", "measured has the names ['x', 'z']"),
        ("tanh(gen)", "tanh(gne)", "Did you mean 'gen'"),
        ("csv: y.csv", "histfactory: y.json", "Unknown output of a spectrum"),
        ("result: y.root", "result: weights.root:y", "2 outputs would be written"),
        ("weights: weights.root", "weights: mc.root", "is one of the inputs"),
        ("slope: {reweight: 1 + 0.1 * tanh(gen)}", "refolding:", "needs a sample or reweight"),
    ],
)
def test_check_rejects_invalid_configuration(trees, run_command, original, replacement, message):
    Path("analysis.yaml").write_text(CONFIG.replace(original, replacement))
    assert message in run_command("run", "--check", "analysis.yaml", exit_status=2)
