"""Validate trees without reading their entries, and substitute placeholders for the fills."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

import hepunfold as hu
from hepunfold.binning import Binning
from hepunfold.matrices import build_matrix, matrix_to_record, prefers_sparse
from hepunfold.response import MigrationCounts

PLACEHOLDER_COUNT = 1e6  # large enough that no bin lacks statistics

is_dry_run = ContextVar("is_dry_run", default=False)


class _FillSkippedError(Exception):
    """`fill_from` has validated its expressions and files, and is about to read entries."""


class _SkippingExecutor:
    def submit(self, function: Callable[..., object], /, *args: object) -> NoReturn:
        raise _FillSkippedError


@contextmanager
def skip_tree_entries() -> Iterator[None]:
    """Make `fill_spectrum` and `fill_response` return placeholders within a ``with`` block."""
    token = is_dry_run.set(True)
    try:
        yield
    finally:
        is_dry_run.reset(token)


def fill_spectrum(
    binning: Binning, files: list[str], replicas: int = 0, **options: Any
) -> hu.Spectrum:
    """Call `Spectrum.fill_from`. In a dry run, return one entry in each bin."""
    spectrum = hu.Spectrum(binning, replicas=replicas)
    if not is_dry_run.get():
        return spectrum.fill_from(files, **options)
    with suppress(_FillSkippedError):
        spectrum.fill_from(files, executor=_SkippingExecutor(), **options)
    bins, ones = np.arange(binning.size), np.ones(binning.size)
    cov = build_matrix(bins, bins, ones, (binning.size, binning.size))
    contents = {"values": ones, "cov": matrix_to_record(cov)}
    return hu.Spectrum.from_record(hu.Spectrum(binning).to_record() | contents)


def fill_response(
    measured_binning: Binning, truth_binning: Binning, files: list[str], **options: Any
) -> hu.Response:
    """Call `Response.fill_from`. In a dry run, return a placeholder that every method accepts."""
    response = hu.Response.empty(measured_binning, truth_binning)
    if not is_dry_run.get():
        return response.fill_from(files, **options)
    with suppress(_FillSkippedError):
        response.fill_from(files, executor=_SkippingExecutor(), **options)
    return _build_placeholder(measured_binning, truth_binning, options.get("variations", ()))


def _build_placeholder(
    measured_binning: Binning, truth_binning: Binning, variation_names: Iterable[str]
) -> hu.Response:
    """Return a response of full rank, in which every bin has entries."""
    shape = measured_binning.size, truth_binning.size
    if prefers_sparse(shape):
        indices = np.arange(max(shape))
        rows, columns = (indices * size // max(shape) for size in shape)
        counts = build_matrix(rows, columns, np.full(indices.size, PLACEHOLDER_COUNT), shape)
    else:
        counts = PLACEHOLDER_COUNT * (np.eye(*shape) + 1 / max(shape))
    simulation = MigrationCounts.from_components(counts, counts)
    variations = dict.fromkeys(variation_names, simulation)
    return hu.Response.from_simulation(measured_binning, truth_binning, simulation, variations)
