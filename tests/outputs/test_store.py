import json
import pickle
import resource
import shutil
import subprocess
from dataclasses import replace

import hist
import numpy as np
import pytest
import uproot
from numpy.testing import assert_array_equal, assert_equal

import hepunfold as hu
from hepunfold.outputs.migrations import FORMAT_VERSION
from hepunfold.outputs.store import save_objects

MIGRATION = np.array([[80.0, 15, 0], [20, 70, 0], [0, 15, 0]])
DATA = [90, 110, 20]


@pytest.fixture
def response():
    edges = np.array([0.0, 1, 3, 7])
    return hu.Response((MIGRATION, edges, edges), truth=[120, 110, 30])


@pytest.fixture
def result(response):
    """A result whose last bin has zero efficiency, so it is NaN with an infinite error."""
    systematics = [hu.Systematic("lumi/2018 é", scale=0.02, group="norm")]
    return hu.Unfolder(response, "ibu", systematics=systematics).unfold(DATA)


def save_and_load(obj, path):
    """Return the loaded copy of `obj`, after asserting that both have the same record."""
    hu.save(obj, path)
    loaded = hu.load(path)
    assert_equal(loaded.to_record(), obj.to_record())
    return loaded


def test_result_round_trips_exactly(result, tmp_path):
    loaded = save_and_load(result, tmp_path / "r.root")
    assert np.isnan(loaded.values[2]) and np.isinf(loaded.errors[2])
    assert repr(loaded) == repr(result)


def test_saved_result_has_root_histograms(result, tmp_path):
    hu.save(result, tmp_path / "r.root")
    with uproot.open(tmp_path / "r.root") as file:
        assert_array_equal(file["unfolded"].values(), [*result.values[:2], 0])
        assert_array_equal(file["unfolded"].variances(), [*result.errors[:2] ** 2, 0])
        assert_array_equal(file["covariance"].values(), np.pad(result.cov[:2, :2], (0, 1)))
        assert_array_equal(file["covariance"].axis(1).edges(), [0, 1, 3, 7])


def test_loaded_unfolder_gives_identical_result(response, tmp_path):
    unfolder = hu.Unfolder(response, "ibu", iterations=7, prior=[1, 2, 3], background=[1, 2, 3])
    loaded = save_and_load(unfolder, tmp_path / "u.root")
    assert_array_equal(loaded.unfold(DATA).cov, unfolder.unfold(DATA).cov)


def test_arrays_round_trip_bitwise_for_any_dtype_and_shape(result, tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "float32": rng.normal(size=(2, 3, 1, 2, 2)).astype("f4"),
        "int64": np.array([2**63 - 1, -(2**53) - 1]),
        "big-endian": np.arange(3, dtype=">u2"),
        "boolean": np.array([True, False, True]),
        "strided 2D": rng.normal(size=(4, 6)).T[::2],
        "strided 1D": np.arange(6.0)[::2],
        "empty": np.zeros((0, 3)),
        "scalar": np.array(1e-38),
        "special floats": np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324]),
    }
    # "arrays" is also the name of a header field.
    json_values = {"numbers": [np.inf, np.nan, 2**70, None, True], "arrays": "a string"}

    loaded = save_and_load(replace(result, settings=arrays | json_values), tmp_path / "r.root")

    for name, expected in arrays.items():
        array = loaded.settings[name]
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert array.tobytes() == expected.tobytes()


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize(
    "axes",
    [
        [hist.axis.Regular(2, 0, 1, name=name) for name in "abcd"],
        [hist.axis.Integer(0, 2, name="n"), hist.axis.Variable([0, 0.1, 2], label="$p_T$ é")],
    ],
)
def test_multidimensional_axes_round_trip(axes, flow, tmp_path):
    rng = np.random.default_rng(1)
    columns = tuple(rng.uniform(0, axes[0].edges[-1], (len(axes), 500)))
    response = hu.Response.empty(axes, axes, flow=flow).fill(columns, columns)
    result = hu.Unfolder(response, "ibu").unfold(response.measured)

    assert save_and_load(response, tmp_path / "a.root") == response
    assert save_and_load(result, tmp_path / "b.root").hist == result.hist
    # With four axes the histogram is flattened, and its ordinary bins include the flow bins.
    preview = uproot.open(tmp_path / "b.root")["unfolded"].values(flow=flow and len(axes) < 4)
    assert_array_equal(preview.ravel(), result.values.ravel())


@pytest.mark.parametrize(
    ("axis_type", "labels"),
    [(hist.axis.StrCategory, ["ee", "µµ"]), (hist.axis.IntCategory, [11, 13])],
)
def test_category_labels_round_trip(axis_type, labels, tmp_path):
    migration = hist.Hist(axis_type(labels, name="reco"), axis_type(labels, name="gen"))
    migration[...] = MIGRATION[:2, :2]
    result = hu.Unfolder(hu.Response(migration, truth_axes="gen"), "ibu").unfold(DATA[:2])
    assert list(save_and_load(result, tmp_path / "r.root").hist.axes[0]) == labels
    assert_array_equal(uproot.open(tmp_path / "r.root")["unfolded"].values(), result.values)


def test_result_without_errors_round_trips(response, tmp_path):
    result = hu.Unfolder(response, "ibu", errors=None).unfold(DATA)
    assert_array_equal(save_and_load(result, tmp_path / "r.root").values, result.values)


def test_key_count_is_independent_of_systematic_count(response, tmp_path):
    systematics = [hu.Systematic(f"s{number}", scale=number / 1e4) for number in range(1, 301)]
    result = hu.Unfolder(response, "ibu", systematics=systematics).unfold(DATA)
    assert len(save_and_load(result, tmp_path / "r.root").uncertainties) == 304
    assert len(uproot.open(tmp_path / "r.root").keys()) == 4


def test_load_concatenates_chunks(result, tmp_path):
    path = str(tmp_path / "r.root")
    save_objects({path: result}, chunk_bytes=64)
    assert len(uproot.open(path).keys(filter_name="hepunfold_bytes_*")) > 2
    assert_equal(hu.load(path).to_record(), result.to_record())


@pytest.mark.parametrize("name", ["a b [1] é.root", "12:30::x.root", "no suffix"])
def test_save_accepts_special_characters_in_file_name(result, tmp_path, name):
    save_and_load(result, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_save_to_directories_preserves_other_keys(response, result, tmp_path):
    path = tmp_path / "all.root"
    with uproot.recreate(path) as file:
        file["note"], file["a/h"] = "user data", np.histogram([1, 2, 2])
        file.mktree("tree", {"x": "f8"}).extend({"x": np.arange(5.0)})
    initial_keys = set(uproot.open(path).keys())

    hu.save(result, path)
    hu.save(response, f"{path}:a")
    hu.save(result, f"{path}:a/b/")
    hu.save(2 * response, f"{path}:/a")

    assert hu.load(f"{path}:a") == 2 * response
    assert_array_equal(hu.load(f"{path}:a/b").cov, hu.load(path).cov)
    with uproot.open(path) as file:
        assert initial_keys < set(file.keys())
        assert all(key.endswith(";1") for key in file)  # no earlier cycle remains
        assert (file["note"], file["tree/x"].array().tolist()) == ("user data", [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("directory_suffix", "message"),
    [("", "key 'unfolded'"), (":note/x", "key 'note'"), (":mc", "contains a saved Response")],
)
def test_save_rejects_conflicting_key(response, result, tmp_path, directory_suffix, message):
    path = tmp_path / "existing.root"
    with uproot.recreate(path) as file:
        file["unfolded"], file["note"] = np.histogram([1, 2]), "user data"
    hu.save(response, f"{path}:mc")
    initial_content = path.read_bytes()
    with pytest.raises(hu.InputError, match=message):
        hu.save(result, f"{path}{directory_suffix}")
    assert path.read_bytes() == initial_content


def test_save_does_not_overwrite_non_root_file(result, tmp_path):
    path = tmp_path / "notes.root"
    path.write_text("user data")
    with pytest.raises(hu.InputError, match="not a ROOT file"):
        hu.save(result, path)
    assert path.read_text() == "user data"


def test_full_disk_preserves_existing_file(result, tmp_path):
    path = tmp_path / "r.root"
    hu.save(result, path)
    initial_content = path.read_bytes()
    large_result = replace(result, settings={"noise": np.random.default_rng(0).random(100_000)})
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard_limit))
    try:
        with pytest.raises(hu.InputError, match=r"Cannot write.*space"):
            hu.save(large_result, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], initial_content)


@pytest.mark.parametrize(
    ("header_update", "message"),
    [
        ({"format": FORMAT_VERSION + 1}, "Upgrade hepunfold"),
        ({"kind": "os:system"}, "Upgrade hepunfold"),
        ({"crc32": 1}, "damaged.*checksum"),
        ({"record": {}}, "damaged"),
        ({"arrays": [{"dtype": "O", "shape": [1], "offset": 0, "place": ["x"]}]}, "damaged"),
    ],
)
def test_load_rejects_newer_or_damaged_header(result, tmp_path, header_update, message):
    path = tmp_path / "r.root"
    hu.save(result, path)
    header = json.loads(uproot.open(path)["hepunfold"])
    with uproot.update(path) as file:
        file["hepunfold"] = json.dumps(header | header_update)
    with pytest.raises(hu.InputError, match=message):
        hu.load(path)


def test_load_checks_format_version_before_other_fields(tmp_path):
    with uproot.recreate(tmp_path / "r.root") as file:
        file["hepunfold"] = json.dumps({"format": FORMAT_VERSION + 1})
    with pytest.raises(hu.InputError, match="Upgrade hepunfold"):
        hu.load(tmp_path / "r.root")


def test_load_rejects_file_truncated_at_any_offset(result, tmp_path):
    hu.save(result, tmp_path / "r.root")
    content = (tmp_path / "r.root").read_bytes()
    for byte_count in np.linspace(0, len(content) - 1, 12).astype(int):
        (tmp_path / "partial.root").write_bytes(content[:byte_count])
        with pytest.raises(hu.InputError, match="is truncated"):
            hu.load(tmp_path / "partial.root")


def test_load_lists_saved_paths_for_wrong_directory(result, tmp_path):
    hu.save(result, f"{tmp_path}/r.root:run1")
    with pytest.raises(hu.InputError, match=r"Load one of.*r\.root:run1"):
        hu.load(tmp_path / "r.root")


def test_save_names_unsupported_type(result, tmp_path):
    with pytest.raises(hu.InputError, match="A list cannot be saved"):
        hu.save([1], tmp_path / "r.root")
    with pytest.raises(hu.InputError, match="settings/code is a module"):
        hu.save(replace(result, settings={"code": pickle}), tmp_path / "r.root")


def test_header_records_provenance(response, tmp_path):
    hu.save(response, tmp_path / "r.root", provenance={"job": 17})
    provenance = json.loads(uproot.open(tmp_path / "r.root")["hepunfold"])["provenance"]
    assert (provenance["job"], provenance["versions"]["hepunfold"]) == (17, hu.__version__)


def read_key_bytes(file, key):
    chunk, _ = file.key(key).get_uncompressed_chunk_cursor()
    return chunk.raw_data


@pytest.mark.parametrize(
    "name", ["cms_zpt_negative_weights", "sphenix_photonjet_roounfold3", "tunfold_toy_results"]
)
def test_save_preserves_classes_that_uproot_cannot_write(
    find_external_file, result, tmp_path, name
):
    original_path = find_external_file(f"{name}.root")
    updated_path = shutil.copyfile(original_path, tmp_path / "copy.root")
    for _ in range(2):  # the second save replaces the keys of the first
        assert_array_equal(save_and_load(result, updated_path).values, result.values)
    with uproot.open(original_path) as original, uproot.open(updated_path) as updated:
        for key, class_name in original.classnames().items():
            if not class_name.startswith("TDirectory"):
                assert_array_equal(read_key_bytes(updated, key), read_key_bytes(original, key))
        assert set(original.file.streamers) <= set(updated.file.streamers)


@pytest.mark.skipif(not shutil.which("root"), reason="ROOT is not installed")
def test_root_reads_result_added_to_file_it_created(result, tmp_path):
    def run_root(code):
        process = subprocess.run(
            ["root", "-l", "-b", "-q", "-e", code], cwd=tmp_path, capture_output=True, text=True
        )
        assert " in <T" not in process.stderr  # as in "Error in <TFile::Init>"
        return process.stdout

    run_root('TFile f("r.root", "new"); TGraph g(7); g.Write("graph"); f.Close();')
    for _ in range(2):
        hu.save(result, tmp_path / "r.root")
    output = run_root(
        'TFile f("r.root"); auto h = f.Get<TH1D>("unfolded"); auto c = f.Get<TH2D>("covariance");'
        'printf("%.17g %.17g %.17g %d", h->GetBinContent(2), h->GetBinError(2),'
        'c->GetBinContent(1, 2), f.Get<TGraph>("graph")->GetN());'
    )
    expected = [result.values[1], result.errors[1], result.cov[0, 1], 7]
    assert list(map(float, output.split())) == pytest.approx(expected, rel=1e-14)
