"""The README's and the tutorial's commands, as they are printed, and the links between the pages."""

import os
import re
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest
from helpers import gli, load_json

from nnunet_ext.study.phantoms import write_phantom
from nnunet_ext.tasks import get_task

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# What the README's `quick` stands for here.
BRIEF = """
based_on = "cpu"
mirrors = 0
[training]
epochs = 1
steps_per_epoch = 20
patch_size = [16, 16, 16]
"""


def commands_of(page):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return "".join(block for block in blocks if not block.startswith(("make ", "pip ")))


def run_script(script, folder, labelled, new):
    for number in range(14):
        destination = folder / (labelled if number < 13 else new)
        write_phantom(destination, gli(number), get_task("brats2023-gli"), number)
    variables = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_readmes_commands_run(tmp_path):
    (tmp_path / "brief.toml").write_text(BRIEF)
    (tmp_path / "scans").symlink_to("validation_data")
    script = commands_of("README.md").replace("--recipe quick", "--recipe brief.toml")
    run_script(
        script.replace("MODEL", "study/nnUNet_results/*/*"), tmp_path, "training_data", "validation_data"
    )
    assert zipfile.ZipFile(tmp_path / "study" / "submission.zip").namelist() == [f"{gli(13)}.nii.gz"]
    for name in ("container/Dockerfile", "masks/volumes.csv", "scores/report.html"):
        assert (tmp_path / name).is_file()


def test_the_tutorials_commands_run(tmp_path):
    scans = Path("nnunet-ext-demo", "scans")
    run_script(commands_of("docs/tutorial.md"), tmp_path, scans / "labelled", scans / "new")
    assert load_json(tmp_path / "pipeline" / "pipeline.json")["members"][0]["folds"] == ["0"]
    assert zipfile.ZipFile(tmp_path / "submission.zip").namelist() == [f"{gli(13)}.nii.gz"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
