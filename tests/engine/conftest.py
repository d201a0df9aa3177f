import pytest

from gradwright.engine import _backend, _fallback


@pytest.fixture(scope="session")
def extension():
    """The compiled module and its path. If it does not build, the tests that need it fail."""
    return _backend.load_native()


@pytest.fixture
def native(extension, monkeypatch):
    monkeypatch.setattr(_backend, "_active", extension[0])


@pytest.fixture(params=["native", "python"])
def backend(request, monkeypatch):
    if request.param == "native":
        request.getfixturevalue("native")
    else:
        monkeypatch.setattr(_backend, "_active", _fallback)
    return request.param
