import pytest

from tests.helpers import need
from tests.remedies.advice import TINY


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny():
    return need("transformers").AutoTokenizer.from_pretrained(TINY)
