import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from nnunet_ext.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def without_the_users_nnunet_folders(monkeypatch):
    for name in [name for name in os.environ if name.startswith("nnUNet_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def run(capsys):
    """Call the command line in this process."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    return call


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("NNUNET_EXT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real scans: set NNUNET_EXT_TEST_DATA")
    return folder
