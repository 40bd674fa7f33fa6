import json
import shutil
from dataclasses import replace

import hist
import numpy as np
import pytest
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import hepunfold as hu
from hepunfold.outputs.hepdata import build_submission_files, write_submission_files
from hepunfold.outputs.hepdata_tables import build_header
from hepunfold.result import get_estimate, replace_estimate
from tests.cases import reports
from tests.outputs.example_results import (
    MARKUP,
    unfold_jet_spectrum,
    unfold_with_latin1_label,
    unfold_with_markup,
)


@pytest.fixture(scope="module")
def result():
    return unfold_jet_spectrum()


def load_validated_tables(directory):
    """Assert that HEPData's validator accepts the submission, and return its tables by name."""
    validator = FullSubmissionValidator()
    is_valid = validator.validate(directory=str(directory))
    assert is_valid, [item.message for items in validator.get_messages().values() for item in items]
    _, *entries = yaml.safe_load_all((directory / "submission.yaml").read_bytes())
    return {
        entry["name"]: yaml.load((directory / entry["data_file"]).read_bytes(), yaml.CSafeLoader)
        for entry in entries
    }


def get_rows(table, column_index=0):
    return table["dependent_variables"][column_index]["values"]


def get_values(table):
    return [row["value"] for row in get_rows(table)]


def compute_total_error(row):
    """Add the errors in quadrature. An asymmetric error counts with its mean square."""
    magnitudes = [
        list(error["asymerror"].values()) if "asymerror" in error else error["symerror"]
        for error in row["errors"]
    ]
    return np.sqrt(sum(np.mean(np.square(magnitude)) for magnitude in magnitudes))


@pytest.mark.parametrize("luminosity", [1, 1e40, 1e-18])
def test_hepdata_has_full_precision(result, tmp_path, luminosity):
    result = result.cross_section(luminosity)

    hu.write_hepdata(result, tmp_path, units="pb", keywords={"cmenergies": [13000]})

    values_table, covariance_table, *other_tables = load_validated_tables(tmp_path).values()
    matrices = result.uncertainties["data"], result.smearing
    assert list(map(get_values, other_tables)) == [item.ravel().tolist() for item in matrices]
    assert get_values(values_table) == result.values.tolist()
    assert get_values(covariance_table) == result.cov.ravel().tolist()
    (axis_variable,) = values_table["independent_variables"]
    assert axis_variable["header"] == {"name": "Jet $p_{T}$", "units": "GeV"}
    assert [row["low"] for row in axis_variable["values"]] == reports.PT_AXIS.edges[:-1].tolist()
    total_errors = list(map(compute_total_error, get_rows(values_table)))
    assert total_errors / result.errors == pytest.approx(1)


def test_hepdata_records_settings_and_versions(result, tmp_path):
    hu.write_hepdata(result, tmp_path)
    metadata = json.loads((tmp_path / "hepunfold.json").read_text())["results"][""]
    assert metadata["settings"] == {"seed": 5, "inputs": {"a.root": "abc123"}}
    assert metadata["versions"]["hepunfold"] == hu.__version__


def test_hepdata_writes_unmeasured_bin_flow_bins_and_intervals(tmp_path):
    response = reports.zero_bin_efficiency(reports.simulate_response(1, flow=True))
    result = hu.Unfolder(response, "fbu").unfold(response.measured)

    hu.write_hepdata({"posterior": result}, tmp_path)

    table = load_validated_tables(tmp_path)["posterior: Unfolded values"]
    assert get_values(table)[7] == "-"
    assert table["independent_variables"][0]["values"][-1] == {"low": 120, "high": np.inf}
    row = get_rows(table, column_index=1)[2]
    limits = [row["value"] + row["errors"][0]["asymerror"][key] for key in ("minus", "plus")]
    lower, upper = result.interval()
    assert limits == pytest.approx([lower[2], upper[2]])


def test_hepdata_writes_sliced_binning_and_result_without_errors(tmp_path):
    sliced_response = reports.simulate_2d_response(
        1, 50_000, binning=reports.build_irregular_binning()
    )
    response = reports.simulate_response(1)
    results = {
        "sliced": hu.Unfolder(sliced_response, "ibu").unfold(sliced_response.simulation.measured),
        "no errors": hu.Unfolder(response, "ibu", errors=None).unfold(response.measured),
    }
    hu.write_hepdata(results, tmp_path)
    assert list(load_validated_tables(tmp_path)) == [
        "sliced: Unfolded values",
        "sliced: Covariance",
        "sliced: Statistical covariance",
        "sliced: Smearing matrix",
        "no errors: Unfolded values",
    ]


def test_published_response_folds_truth_to_measured_counts(result, tmp_path):
    response = reports.simulate_2d_response(1, 20_000, binning=reports.build_irregular_binning())

    hu.write_hepdata(result, tmp_path, response={"ee": response, "sideband": None})

    tables = load_validated_tables(tmp_path)
    table, acceptance = tables["ee: Response matrix"], get_values(tables["ee: Acceptance"])
    rows, columns = (
        np.array([row["value"] for row in variable["values"]]) - 1
        for variable in table["independent_variables"]
    )
    folded = np.bincount(rows, get_values(table) * response.simulation.truth[columns])
    assert folded / acceptance == pytest.approx(response.simulation.measured)
    assert np.bincount(columns, get_values(table)) == pytest.approx(
        get_values(tables["ee: Efficiency"])
    )


def test_joined_result_has_tables_of_parts_and_cross_covariance(result, tmp_path):
    joined = hu.join_results({"fine": result.density(), "coarse": result.rebin(2)})

    hu.write_hepdata(joined, tmp_path)

    tables = load_validated_tables(tmp_path)
    assert get_values(tables["coarse: Unfolded values"]) == result.rebin(2).values.tolist()
    for name, cov in (("C", result.cov), ("Statistical c", result.uncertainties["data"])):
        cross_cov = np.reshape(get_values(tables[f"Joined: {name}ovariance"]), (12, 12))[:8, 8:]
        expected = cov.reshape(8, 4, 2).sum(2) / reports.PT_AXIS.widths[:, None]
        assert cross_cov == pytest.approx(expected)


def test_optional_matrices_are_omitted_before_total_covariance(tmp_path):
    result = unfold_diagonal(hu.Binning.of(np.arange(101.0)), np.random.default_rng(0))
    with pytest.warns(hu.UnfoldingWarning, match="omits: statistical covariance, smearing matrix"):
        files = build_submission_files({"": result}, max_submission_bytes=150_000)
    assert [name for name in files if name.endswith(".npy")] == ["covariance_1.npy"]


def test_hepdata_escapes_markup(tmp_path):
    hu.write_hepdata({MARKUP: unfold_with_markup()}, tmp_path, title=MARKUP, comment=MARKUP)
    table, *_ = load_validated_tables(tmp_path).values()
    assert table["independent_variables"][0]["values"][0]["value"] == MARKUP
    assert get_rows(table)[0]["errors"][-1]["label"] == f"sys,{MARKUP}"


def test_hepdata_replaces_invalid_utf8(tmp_path):
    hu.write_hepdata(unfold_with_latin1_label(), tmp_path)
    (table,) = load_validated_tables(tmp_path).values()
    assert table["independent_variables"][0]["header"]["name"] == "?m"


def test_large_table_is_split(result, tmp_path):
    write_submission_files(build_submission_files({"": result}, max_table_bytes=2000), tmp_path)
    tables = load_validated_tables(tmp_path)
    covariance_tables = [table for name, table in tables.items() if "Covariance" in name]
    assert len(covariance_tables) > 1
    elements = [value for table in covariance_tables for value in get_values(table)]
    assert elements == result.cov.ravel().tolist()


def test_rewrite_deletes_only_tables_of_previous_submission(result, tmp_path):
    write_submission_files(build_submission_files({"": result}, max_table_bytes=2000), tmp_path)
    user_file = tmp_path / "values_9.yaml"
    user_file.write_text("user data")

    hu.write_hepdata(result, tmp_path)

    assert user_file.read_text() == "user data"
    user_file.unlink()  # the validator rejects every unlisted file
    assert len(load_validated_tables(tmp_path)) == 4


def test_hepdata_rejects_too_many_bins(tmp_path):
    unfolder = hu.Unfolder(hu.Response.from_matrix(np.ones((1, 2001))), "ibu", errors=None)
    with pytest.raises(hu.InputError, match="limit is 2,000"):
        hu.write_hepdata(unfolder.unfold([100]), tmp_path / "hepdata")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("label", "name", "units"),
    [
        ("p_{T}^{#mu} (GeV/#it{c})", r"$p_{T}^{\mu}$", r"$\mathrm{GeV}/\mathit{c}$"),
        ("$m$ [GeV/$c^2$]", "$m$", "GeV/$c^2$"),
        ("#Delta#phi (rad)", r"$\Delta\phi$", "rad"),
        ("d_{0} (#mum)", "$d_{0}$", r"$\mu m$"),
        *[
            (label, label, None)
            for label in ("m(jj)", "y (leading jet)", "y (pT > 30 GeV)", "y (13 TeV)", "$x[0]$")
        ],
    ],
)
def test_header_has_latex_name_and_units(label, name, units):
    header = build_header(label)
    assert (header["name"], header.get("units")) == (name, units)


def test_density_has_inverse_units_of_axis(result, tmp_path):
    hu.write_hepdata(result.density(), tmp_path)
    tables = load_validated_tables(tmp_path).values()
    units = [table["dependent_variables"][0]["header"].get("units") for table in tables]
    assert units == ["1/GeV", "(1/GeV)$^2$", "(1/GeV)$^2$", None]


def test_units_apply_only_to_results_like_the_first(result, tmp_path):
    cross_section = result.cross_section(140)
    results = {"absolute": cross_section, "shape": result.normalized(), "twin": cross_section}
    hu.write_hepdata(results, tmp_path, units="fb")
    tables = (yaml.safe_load((tmp_path / f"values_{n}.yaml").read_bytes()) for n in (1, 2, 3))
    units = [table["dependent_variables"][0]["header"].get("units") for table in tables]
    assert units == ["fb", None, "fb"]


def unfold_diagonal(binning, rng):
    """Unfold with a diagonal response in which some bins are unmeasured and some are empty."""
    efficiencies = rng.choice([0, 0.5, 0.9, 0.9], binning.size)
    efficiencies[0] = 0.8
    response = hu.Response(np.diag(100 * efficiencies), truth=np.full(binning.size, 100.0))
    data = rng.choice([0, 5, 50], binning.size) * (efficiencies > 0)
    data[0] = 40
    return replace(hu.Unfolder(response, "ibu").unfold(data), binning=binning)


def draw_edges(rng):
    edges = np.sort(rng.choice(np.arange(-5.0, 6), rng.integers(2, 4), replace=False)).tolist()
    return [-np.inf] * rng.integers(2) + edges + [np.inf] * rng.integers(2)


def draw_axis(rng):
    return [
        draw_edges(rng),
        hist.axis.Integer(0, 2),
        hist.axis.IntCategory([-11, 13]),
        hist.axis.StrCategory(["1-2", "1e-3-2e3", "e#mu"]),
    ][rng.choice([0, 0, 1, 2, 3])]


def draw_binning(rng, kind):
    if kind == "sliced":
        outer = hu.Binning.of([draw_axis(rng)])
        return hu.Binning.sliced(outer, [draw_edges(rng) for _ in range(outer.size)])
    axes = [draw_axis(rng) for _ in range(rng.integers(1, 3))]
    binning = hu.Binning.of(axes, flow=kind == "flow")
    if kind == "masked":
        return binning.masked(np.append(False, rng.random(binning.size - 1) < 0.3))
    if kind == "merged":
        return binning.merged(np.arange(binning.size) < min(2, binning.shape[-1]))
    return binning


@pytest.mark.parametrize("kind", ["grid", "flow", "sliced", "masked", "merged"])
def test_random_binnings_validate(tmp_path, kind):
    rng = np.random.default_rng(0)
    results = {str(index): unfold_diagonal(draw_binning(rng, kind), rng) for index in range(10)}
    hu.write_hepdata(results, tmp_path)
    for path in (*tmp_path.glob("statistical*"), *tmp_path.glob("smearing*")):
        shutil.copy(tmp_path / "values_1.yaml", path)  # their bins are those of the covariance
    tables = load_validated_tables(tmp_path)
    for label, result in results.items():
        expected = ["-" if np.isnan(value) else value for value in result.values.ravel()]
        assert get_values(tables[f"{label}: Unfolded values"]) == expected


def test_different_overflow_bins_are_inequalities(tmp_path):
    binning = hu.Binning.sliced([0, 1, 2], [[0, 50, np.inf], [0, 80, np.inf]])
    hu.write_hepdata(unfold_diagonal(binning, np.random.default_rng(0)), tmp_path)
    table = load_validated_tables(tmp_path)["Unfolded values"]
    assert table["independent_variables"][1]["values"] == [
        {"low": 0, "high": 50},
        {"value": ">= 50.0"},
        {"low": 0, "high": 80},
        {"value": ">= 80.0"},
    ]


def test_covariance_above_upload_limit_is_resource(result, tmp_path):
    large_result = unfold_diagonal(hu.Binning.of(np.arange(1201.0)), np.random.default_rng(0))

    hu.write_hepdata({"large": large_result, "small": result}, tmp_path)

    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 52_000_000
    assert "small: Covariance" in load_validated_tables(tmp_path)
    is_measured = ~np.isnan(large_result.values)
    block = np.ix_(is_measured, is_measured)
    assert np.array_equal(np.load(tmp_path / "covariance_1.npy")[block], large_result.cov[block])
    hu.write_hepdata(result, tmp_path)
    assert len(load_validated_tables(tmp_path)) == 4


def test_too_many_systematics_are_summed_by_group(tmp_path):
    rng = np.random.default_rng(0)
    result = unfold_diagonal(hu.Binning.of(np.arange(7.0)), rng)
    shifts = {f"s{index}": rng.normal(size=(2, 6)) for index in range(300)}
    result = replace(
        replace_estimate(result, replace(get_estimate(result), shifts=shifts)),
        group_of={f"s{index}": "jets" for index in range(100)},
    )

    with pytest.warns(hu.UnfoldingWarning, match="by group"):
        files = build_submission_files({"": result}, max_submission_bytes=50_000)

    write_submission_files(files, tmp_path)
    first_row = get_rows(load_validated_tables(tmp_path)["Unfolded values"])[0]
    labels = {error["label"] for error in first_row["errors"]}
    assert {"stat,data", "stat,response", "sys,jets", "sys,151 others"} <= labels
    assert compute_total_error(first_row) == pytest.approx(result.errors[0])


def test_submission_above_upload_limit_is_refused(result):
    with pytest.raises(hu.InputError, match="too large to upload"):
        build_submission_files({"": result}, max_submission_bytes=2000)
