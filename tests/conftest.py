from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def own_store(tmp_path_factory):
    "Tests never read or write the user's store."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRNO_HOME", str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture(scope="session")
def real_data():
    "Real rows and photographs, which the project does not ship."
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    "The folder of a tiny random vision-language model."
    from drno.core.tiny import tiny_folder

    return tiny_folder(tmp_path_factory.mktemp("tiny_vlm"))
