import base64
import io
import re

import numpy as np
import pytest
from helpers import ORIENTATIONS, SHAPE, gli, save, save_case, tumour
from PIL import Image

from nnunet_ext.evaluation import evaluate


def report(folder, **options):
    evaluate(folder / "pred", folder / "scans", "brats2023-gli", folder / "out", **options)
    return (folder / "out" / "report.html").read_text(encoding="utf-8")


def test_the_report_needs_no_network_and_keeps_names_as_text(tmp_path):
    case = '<img src=x onerror="alert()">'
    save_case(tmp_path / "scans", case, mask=tumour())
    save(tmp_path / "pred" / f"{case}.nii.gz", tumour(netc=3))
    page = report(tmp_path, images=tmp_path / "scans")
    assert case not in page
    assert "<h3>&lt;img src=x" in page
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}


def test_the_worst_cases_are_shown_worst_first(tmp_path):
    for number in range(8):
        save_case(tmp_path / "scans", gli(number), mask=tumour())
        save(tmp_path / "pred" / f"{gli(number)}.nii.gz", np.roll(tumour(), number, axis=1))
    assert re.findall(r"<h3>(\S+)", report(tmp_path, images=tmp_path / "scans")) == list(
        map(gli, range(7, 1, -1))
    )
    assert "<h3>" not in report(tmp_path)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
def test_the_sides_are_marked_rightly_in_any_orientation(tmp_path, orientation):
    mask = np.zeros(SHAPE, np.uint8)
    mask[:4, :4, -4:] = 1  # on LPS axes: right, anterior, superior
    save_case(tmp_path / "scans", gli(1), mask=mask, orientation=orientation)
    save(tmp_path / "pred" / f"{gli(1)}.nii.gz", 0 * mask)
    views = re.findall(
        r'base64,([^"]+)" alt="\w+ reference(.*?)</div>', report(tmp_path, images=tmp_path / "scans"), re.S
    )
    assert len(views) == 3
    for png, marks in views:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))
        rows, columns = np.nonzero(pixels[..., 0] != pixels[..., 2])
        sides = dict(re.findall(r'style="(\w+): -11px">(\w)', marks))
        nearest = ["top" if rows.max() < 8 else "bottom", "left" if columns.max() < 8 else "right"]
        assert {sides[side] for side in nearest} < set("RAS")
