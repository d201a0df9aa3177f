import warnings

import pytest

from gradwright.safe import DisconnectedGradientWarning


@pytest.fixture(autouse=True)
def _unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DisconnectedGradientWarning)
        warnings.filterwarnings("error", "There is a performance drop")
        yield
