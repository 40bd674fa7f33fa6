"""The figures and tables for an analysis note, as outputs of the command line."""

import matplotlib as mpl
import pytest

pytestmark = pytest.mark.usefixtures("input_files")

UNFOLD_ARGUMENTS = (
    "unfold --response mc.root:nominal/migration --truth mc.root:gen --measured mc.root:reco "
    "--data data.root:data --background qcd=mc.root:nominal/bkg --method ibu"
)


@pytest.mark.parametrize(
    ("kind", "expected_text"),
    [
        ("prefit", "Pre-fit uncertainty"),
        ("detector_level", "Post-fit uncertainty"),
        ("uncertainties", "Data statistics"),
        ("correlation", "Correlation [%]"),
        ("migration", "Migration"),
        ("v2", "Ratio to data"),
    ],
)
def test_second_suffix_selects_figure(run_command, tmp_path, kind, expected_text):
    with mpl.rc_context({"svg.fonttype": "none"}):
        run_command(*UNFOLD_ARGUMENTS.split(), "--experiment", "CMS", "-o", f"jets.{kind}.svg")
    source = (tmp_path / f"jets.{kind}.svg").read_text(encoding="utf-8")
    assert expected_text in source and ">CMS<" in source


def test_tex_suffix_writes_tables_and_hepdata_gets_response(run_command, tmp_path):
    run_command(*UNFOLD_ARGUMENTS.split(), "-o", "jets.tex", "--hepdata", "hepdata")
    assert r"\label{tab:jets:breakdown}" in (tmp_path / "jets.tex").read_text()
    assert (tmp_path / "hepdata" / "response_1.yaml").is_file()
