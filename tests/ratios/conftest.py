import pytest

from hepunfold import ratios
from tests.ratios.gaussian_samples import ORIGINAL, TARGET, to_data_frame


@pytest.fixture(scope="session")
def reweighter():
    return ratios.Reweighter().fit(to_data_frame(ORIGINAL), to_data_frame(TARGET))
