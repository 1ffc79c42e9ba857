import pytest


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The folder of tuning records, which starts absent."""
    monkeypatch.setenv("POLYSCHED_TUNING_DIR", str(tmp_path / "records"))
    return tmp_path / "records"
