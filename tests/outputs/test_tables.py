import csv
import json

import numpy as np
import pytest

import hepunfold as hu
from tests.cases import reports
from tests.outputs.example_results import MARKUP, unfold_jet_spectrum, unfold_with_markup


@pytest.fixture(scope="module")
def result():
    return unfold_jet_spectrum()


def test_csv_has_full_precision_and_provenance(result, tmp_path):
    hu.write_csv(result, tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [float(row["value"]) for row in rows] == result.values.tolist()
    assert [float(row["pt_high"]) for row in rows] == reports.PT_AXIS.edges[1:].tolist()
    variances = [float(row["error_energy scale"]) ** 2 for row in rows]
    assert variances == pytest.approx(np.diag(result.uncertainties["energy scale"]))
    assert json.loads(rows[0]["provenance"])["settings"]["seed"] == 5


def test_csv_escapes_formulas(tmp_path):
    hu.write_csv(unfold_with_markup(), tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="", encoding="utf-8") as stream:
        header, first_row, *_ = csv.reader(stream)
    assert header[1] == first_row[1] == f"'{MARKUP}"


def test_json_has_full_precision_and_provenance(result, tmp_path):
    hu.write_json(result, tmp_path / "table.json")
    document = json.loads((tmp_path / "table.json").read_text())
    assert document["covariance"] == result.cov.tolist()
    assert document["settings"]["inputs"] == {"a.root": "abc123"}


def test_json_keeps_studies_with_duplicate_titles(result, tmp_path):
    study = hu.studies.closure(hu.Unfolder(reports.simulate_response(1), "ibu"))
    hu.write_json(result, tmp_path / "table.json", studies=[study, study])
    studies = json.loads((tmp_path / "table.json").read_text())["studies"]
    assert [entry["verdict"] for entry in studies.values()] == ["passed"] * 2


def test_json_writes_nonfinite_numbers_as_null(tmp_path):
    response = reports.zero_bin_efficiency(reports.simulate_response(1, flow=True))
    result = hu.Unfolder(response, "ibu", prior=np.ones(10)).unfold(response.measured)
    hu.write_json(result, tmp_path / "table.json")
    document = json.loads((tmp_path / "table.json").read_text(), parse_constant=pytest.fail)
    assert document["value"][7] is document["error"][7] is document["axes"][0]["low"][0] is None
