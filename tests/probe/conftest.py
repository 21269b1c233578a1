import pytest

from tests.support.probes import random_document, save_model


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for seed in range(8):
        (folder / f"{seed}.txt").write_text(random_document(seed))
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")
