"""Read a prediction and its uncertainties from a histogram, a HEPData table or a YODA file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from hepunfold.binning.cells import strip_flow_cells
from hepunfold.covariance import (
    Covariance,
    FactoredCovariance,
    check_covariance_memory,
    transform_covariance,
)
from hepunfold.errors import InputError, check_choice, check_open_interval, warn
from hepunfold.inputs.converters import read_histogram
from hepunfold.inputs.covariance import read_covariance
from hepunfold.inputs.predictions.prediction import Combination, Prediction, Table, VariationGroup
from hepunfold.inputs.predictions.rows import HistogramRows, Rows, SlicedRows
from hepunfold.inputs.root_files import (
    cache_open_files,
    check_file_exists,
    is_prediction_path,
    list_keys,
    split_path,
)
from hepunfold.matrices import build_matrix
from hepunfold.typing import Array, FilePath, HistogramLike

if TYPE_CHECKING:
    from hepunfold.inputs.predictions.hepdata import HepdataFile
    from hepunfold.inputs.predictions.yoda import YodaFile

# A histogram or a path, or the path of each slice along the last axis.
type PredictionSource = HistogramLike | Sequence[FilePath]
type PredictionLike = Prediction | PredictionSource
# A pattern of weight names or a source, a list of them, or such lists by name.
type VariationsLike = str | Sequence[PredictionSource] | Mapping[str, Sequence[PredictionSource]]

# Errors with these labels, in lower case, are independent between bins.
UNCORRELATED_LABELS = "*stat*", "*uncor*", "mc*", "num*", "*integration*", "unlabeled *"
TOTAL_LABELS = "", "total", "tot", "total error", "total uncertainty"
MIN_MEMBER_COUNTS = {"replicas": 2, "hessian_pairs": 2}


def read_prediction(
    source: PredictionSource,
    *,
    cov: HistogramLike | None = None,
    density: bool | None = None,
    scale: float = 1.0,
    envelope: VariationsLike | None = None,
    replicas: VariationsLike | None = None,
    hessian: VariationsLike | None = None,
    hessian_pairs: VariationsLike | None = None,
    uncorrelated: str | Sequence[str] = UNCORRELATED_LABELS,
) -> Prediction:
    """Read a prediction with its uncertainties, for `Result.chi2`, the figures and the report.

    Parameters
    ----------
    source
        ``"table.yaml"`` or ``"table.yaml:column"`` of HEPData, ``"file.yoda:/path"``, or any
        histogram. A list of paths gives the slices of a result along its last axis.
    cov
        The covariance or the variances of the bins of `source`, or a HEPData table with the
        covariance. It replaces the errors that `source` holds.
    density
        Whether the values are divided by the bin widths. By default a YODA histogram is not, and
        other sources are compared with the result to decide.
    scale
        A factor on the values and their uncertainties, such as 1000 from pb to fb.
    envelope, replicas, hessian, hessian_pairs
        Varied predictions: patterns of weight names in a YODA file such as ``"MUR*"``, histograms
        or paths. They give the largest deviation, the standard deviation, the quadrature sum of
        the deviations, and that of half the differences of consecutive members. ``{name: members}``
        gives several independent groups.
    uncorrelated
        Patterns of the labels of the errors that are independent between bins. Each other error
        shifts all bins coherently.
    """
    check_choice("density", density, [False, True, None])
    check_open_interval("scale", scale, 0, np.inf)
    reader = _Reader()
    members_by_combination: dict[Combination, VariationsLike | None] = {
        "envelope": envelope,
        "replicas": replicas,
        "hessian": hessian,
        "hessian_pairs": hessian_pairs,
    }
    with cache_open_files():
        table, name = reader.read_table(source), _describe_source(source)
        patterns = [uncorrelated] if isinstance(uncorrelated, str) else uncorrelated
        covariances, variations = _divide_errors(table, patterns)
        if cov is not None:
            covariances, variations = (reader.read_covariance(cov, table.rows),), {}
        for combination, groups in members_by_combination.items():
            by_name = groups if isinstance(groups, Mapping) else {"": groups}
            for label, members in by_name.items():
                if members is not None and (group := reader.read_members(members, source, table)):
                    _check_member_count(combination, len(group), name)
                    key = f"{label} ({combination})" if label else f"({combination})"
                    variations[key] = VariationGroup(combination, np.array(group))
        has_choice = cov is not None or any(
            groups is not None for groups in members_by_combination.values()
        )
        if not has_choice and (weights := reader.list_weights(source)):
            warn(
                f"{name} has {len(weights)} weight variations, such as {weights[0]!r}, which are "
                "not used. Select them with envelope, replicas or hessian of read_prediction, or "
                "pass envelope=[]."
            )
    return Prediction(
        name,
        table.rows,
        scale * table.values,
        tuple(_scale_covariance(item, scale) for item in covariances),
        {key: item._replace(members=scale * item.members) for key, item in variations.items()},
        table.is_density if density is None else density,
        is_tabulated=_is_tabulated(source),
    )


def to_prediction(
    source: PredictionLike, cov: HistogramLike | None = None, label: str = ""
) -> Prediction:
    """Convert the argument of a comparison. The variances of a histogram are not used.

    `cov` replaces all uncertainties, and `label` identifies the prediction in messages.
    """
    reader = _Reader()
    if isinstance(source, Prediction):
        prediction = source
    elif _is_tabulated(source):
        return read_prediction(source, cov=cov)
    else:
        table = reader.read_table(source, f"prediction {label!r}" if label else "prediction")
        prediction = Prediction(_describe_source(source, label), table.rows, table.values)
    if cov is None:
        return prediction
    covariances = (reader.read_covariance(cov, prediction.rows),)
    return replace(prediction, covariances=covariances, variations={})


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _list_slice_paths(source: Any) -> list[str]:
    """Return the paths if `source` is a list of them."""
    is_list = isinstance(source, list | tuple) and all(map(_is_path, source))
    return list(map(os.fspath, source)) if is_list else []


def _list_paths(source: Any) -> list[str]:
    return [os.fspath(source)] if _is_path(source) else _list_slice_paths(source)


def _is_tabulated(source: PredictionSource) -> bool:
    return any(is_prediction_path(split_path(path)[0]) for path in _list_paths(source))


def _describe_source(source: PredictionSource, label: str = "") -> str:
    paths = _list_paths(source)
    description = repr(label) if label else f"{paths[0]}, ..." if paths[1:] else "".join(paths)
    return f"The prediction {description}".rstrip()


@dataclass
class _Reader:
    """Reads tables, and parses each file only once."""

    _file_by_path: dict[str, HepdataFile | YodaFile] = field(default_factory=dict)

    def read_table(self, source: Any, role: str = "prediction", weight: str | None = None) -> Table:
        """Read `source`, or its variation with the name `weight`."""
        if paths := _list_slice_paths(source):
            return _concatenate_slices([self.read_table(path, role, weight) for path in paths])
        if not _is_tabulated(source):
            histogram = read_histogram(source, role, validate=False)
            rows, values = HistogramRows(histogram), histogram.sumw.ravel()
            if histogram.is_array or not histogram.has_variances:
                return Table(rows, values, {}, None)
            return Table.from_sums(rows, values, histogram.variances.ravel(), None)
        file, key = self._open_file(source)
        if weight is not None:
            check_choice(f"weight of {source}:", weight, self.list_weights(source))
        return file.read_table(key if weight is None else f"{key}[{weight}]")

    def list_weights(self, source: PredictionSource) -> list[str]:
        """Return the names of the weight variations of a YODA object, or of a first slice."""
        if not _is_tabulated(path := next(iter(_list_paths(source)), "")):
            return []
        file, key = self._open_file(path)
        return file.list_weights(key) if hasattr(file, "list_weights") else []

    def read_members(self, members: Any, source: PredictionSource, nominal: Table) -> list[Array]:
        """Return the values of the varied predictions that `members` select."""
        weights, tables = self.list_weights(source), []
        selected_weights: dict[str, None] = {}
        for member in members if isinstance(members, list | tuple) else [members]:
            if isinstance(member, Real):
                raise InputError(f"Variations must be a list of spectra, not {members!r:.80}.")
            file, key = split_path(member) if isinstance(member, str) else ("", "")
            if file and not os.path.isfile(file) and _is_tabulated(source):
                selected_weights |= dict.fromkeys(_match_names(member, weights, "weight variation"))
            elif "*" in key and not is_prediction_path(file):
                keys = _match_names(key, list_keys(file), f"key of {file}")
                tables += [self.read_table(f"{file}:{item}", "variation") for item in keys]
            else:
                tables.append(self.read_table(member, "variation"))
        tables += [self.read_table(source, weight=weight) for weight in selected_weights]
        return [_align_member(table, nominal, source) for table in tables]

    def read_covariance(self, source: Any, rows: Rows) -> Covariance:
        """Read a covariance or variances over `rows`, with or without their flow bins."""
        if _is_path(source) and _is_tabulated(source):
            file, key = self._open_file(source)
            if not hasattr(file, "read_covariance"):
                raise InputError(f"The covariance {source} must be a HEPData table or a matrix.")
            source = file.read_covariance(key)
        histogram = read_histogram(source, "covariance of the prediction")
        cov, is_in_range = strip_flow_cells(histogram.sumw), rows.is_in_range
        for indices in np.flatnonzero(is_in_range), np.arange(is_in_range.size):
            if cov.shape == (indices.size, indices.size):
                check_covariance_memory(is_in_range.size)
                padded = np.zeros((is_in_range.size,) * 2)
                padded[np.ix_(indices, indices)] = read_covariance(cov, indices.size)
                return padded
            if cov.size == indices.size and histogram.is_array:
                if cov.min() < 0:
                    raise InputError(f"The prediction has the negative variance {cov.min():g}.")
                errors = np.zeros(is_in_range.size)
                errors[indices] = np.sqrt(cov.ravel())
                return _build_diagonal_covariance(errors)
        count = is_in_range.sum()
        raise InputError(
            f"The covariance of the prediction has shape {cov.shape}, but the prediction has "
            f"{count} bins. Pass a {count} by {count} matrix, or {count} variances."
        )

    def _open_file(self, path: FilePath) -> tuple[HepdataFile | YodaFile, str]:
        """Return the file and the complete key. Both readers import PyYAML."""
        from hepunfold.inputs.predictions.hepdata import HepdataFile
        from hepunfold.inputs.predictions.yoda import YodaFile

        file_path, key = split_path(path)
        if file_path not in self._file_by_path:
            check_file_exists(file_path)
            is_yaml = file_path.lower().endswith((".yaml", ".yml"))
            self._file_by_path[file_path] = (HepdataFile if is_yaml else YodaFile)(file_path)
        file = self._file_by_path[file_path]
        return file, file.resolve_key(key) if isinstance(file, YodaFile) else key


def _match_names(pattern: str, names: Sequence[str], description: str) -> list[str]:
    """Return the `names` that match `pattern`, with their numbers in ascending order."""
    matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not matches:
        check_choice(description, pattern, names)
    return sorted(matches, key=lambda name: re.sub(r"\d+", lambda item: item[0].zfill(20), name))


def _align_member(member: Table, nominal: Table, source: PredictionSource) -> Array:
    """Return the values of a variation in the rows of `nominal`. A plain array has its bins."""
    values, is_in_range = member.values, nominal.rows.is_in_range
    if not nominal.rows.matches(member.rows):
        is_array = isinstance(member.rows, HistogramRows) and member.rows.histogram.is_array
        if not is_array or member.rows.is_in_range.sum() != is_in_range.sum():
            raise InputError(f"{_describe_source(source)} and a variation have different bins.")
        values = nominal.values.copy()
        values[is_in_range] = member.values[member.rows.is_in_range]
    if np.any(~np.isfinite(values) & np.isfinite(nominal.values) & is_in_range):
        raise InputError(f"{_describe_source(source)} has a variation that is NaN or infinite.")
    return np.where(np.isfinite(values), values, nominal.values)


def _check_member_count(combination: Combination, count: int, name: str) -> None:
    if count < MIN_MEMBER_COUNTS.get(combination, 1):
        raise InputError(f"{name} has {count} member in {combination}, which needs at least 2.")
    if combination == "hessian_pairs" and count % 2:
        raise InputError(
            f"{name} has {count} members in hessian_pairs, which needs an even number. Exclude the "
            "central member."
        )


def _concatenate_slices(tables: Sequence[Table]) -> Table:
    if len(density_flags := {table.is_density for table in tables}) > 1:
        raise InputError("The slices of a prediction mix histograms with estimates or scatters.")
    labels = dict.fromkeys(label for table in tables for label in table.shifts_by_label)
    shifts = {
        label: np.hstack(
            [table.shifts_by_label.get(label, np.zeros((2, table.values.size))) for table in tables]
        )
        for label in labels
    }
    rows = SlicedRows(tuple(table.rows for table in tables))
    return Table(rows, np.concatenate([table.values for table in tables]), shifts, *density_flags)


def _divide_errors(
    table: Table, uncorrelated: Sequence[str]
) -> tuple[tuple[Covariance, ...], dict[str, VariationGroup]]:
    """Return the covariances of the uncorrelated errors (down, up), and the other errors.

    What a total error has beyond the other errors is uncorrelated.
    """
    variances, correlated_variances, total_variances = np.zeros((3, 2, table.values.size))
    variations = {}
    for label, shifts in table.shifts_by_label.items():
        shifts, lowercase = np.nan_to_num(shifts, posinf=0, neginf=0), label.lower()
        # Some writers give both errors as magnitudes, which is unambiguous if they are equal.
        if np.array_equal(shifts[0], shifts[1]):
            shifts = shifts * [[1], [-1]]
        squares = np.array([shifts.min(0).clip(max=0), shifts.max(0).clip(min=0)]) ** 2
        if lowercase in TOTAL_LABELS:
            total_variances = shifts[::-1] ** 2
        elif any(fnmatchcase(lowercase, pattern.lower()) for pattern in uncorrelated):
            variances += squares
        else:
            correlated_variances += squares
            variations[label] = VariationGroup("pair", table.values + shifts)
    errors = np.sqrt(np.maximum(variances, total_variances - correlated_variances))
    sides = errors[:1] if np.array_equal(*errors) else errors
    return tuple(map(_build_diagonal_covariance, sides)) if errors.any() else (), variations


def _build_diagonal_covariance(errors: Array) -> FactoredCovariance:
    indices = np.arange(errors.size)
    return FactoredCovariance.from_factor(
        build_matrix(indices, indices, errors, (errors.size, errors.size))
    )


def _scale_covariance(cov: Covariance, scale: float) -> Covariance:
    return transform_covariance(cov, lambda rows: rows * scale)
