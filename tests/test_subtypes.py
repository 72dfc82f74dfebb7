import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, silhouette_score

from nnunet_ext.errors import InputError
from nnunet_ext.postprocessing.subtypes import Subtypes, fit_subtypes
from nnunet_ext.storage import read_json, validated, write_json


def planted(sizes, seed=0):
    """Log-normal features on scales from 1e-6 to 1e6. The first ten of each twenty mark one group."""
    random = np.random.default_rng(seed)
    groups = np.repeat(range(len(sizes)), sizes)
    marks = (np.arange(80) // 20 == groups[:, None]) & (np.arange(80) % 20 < 10)
    return np.exp(random.normal(size=marks.shape) + 6 * marks) * np.logspace(-6, 6, 80), groups


def named(values):
    return {f"case{i:04d}": {f"f{j}": value for j, value in enumerate(row)} for i, row in enumerate(values)}


def assigned(subtypes, values):
    return [subtypes.assign(features) for features in named(values).values()]


@pytest.mark.parametrize("sizes", [(6, 4), (30, 20, 10), (200, 20)])
def test_planted_groups_are_found_in_unseen_cases(sizes):
    subtypes = fit_subtypes(named(planted(sizes)[0]), "default")
    unseen, groups = planted(sizes, seed=1)
    assert subtypes.count == len(sizes) == max(subtypes.silhouettes, key=subtypes.silhouettes.get)
    assert assigned(subtypes, unseen) == groups.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_outliers_neither_make_a_subtype_nor_hide_one(seed):
    values, groups = planted((22, 18), seed)
    values[0] *= 1e12
    values[1, ::2] *= -1e9
    subtypes = fit_subtypes(named(values), "default")
    assert subtypes.count == 2
    assert assigned(subtypes, values)[2:] == groups[2:].tolist()


def test_marks_name_what_was_planted():
    marks = fit_subtypes(named(planted((30, 20, 10))[0]), "default").marks()
    for group in (1, 2):
        assert len(marks[group]) == 3
        assert all(int(name[1:]) // 10 == 2 * group and offset > 1 for name, offset in marks[group].items())


def test_the_paper_preset_is_plain_pca_and_k_means_on_unit_vectors():
    random = np.random.default_rng(0)
    values = np.repeat(random.uniform(1, 9, (3, 12)), 15, axis=0) + random.normal(0, 0.3, (45, 12))
    values[:, 0] = 0
    values *= random.uniform(1, 100, (45, 1))
    subtypes = fit_subtypes(named(values), "paper")
    points = PCA(0.99).fit_transform(values / np.linalg.norm(values, axis=1, keepdims=True))
    groups = KMeans(3, n_init=5, random_state=1).fit_predict(points)
    assert subtypes.components == points.shape[1]
    assert adjusted_rand_score(groups, assigned(subtypes, values)) == 1
    assert subtypes.silhouettes[3] == pytest.approx(silhouette_score(points, groups), abs=1e-6)
    projected = [subtypes.project(features) for features in named(values).values()]
    assert np.abs(projected) == pytest.approx(np.abs(points[:, :2]), abs=1e-5)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_fit_ignores_order_and_survives_storage(preset, tmp_path):
    values = planted((12, 8))[0]
    features = named(values)
    subtypes = fit_subtypes(features, preset)
    assert fit_subtypes(dict(reversed(features.items())), preset) == subtypes
    write_json(tmp_path / "subtypes.json", subtypes)
    stored = Subtypes.model_validate(read_json(tmp_path / "subtypes.json"))
    backwards = [stored.assign(dict(reversed(case.items()))) for case in features.values()]
    assert backwards == assigned(subtypes, values)
    assert stored == subtypes


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_too_few_or_identical_cases_have_no_subtypes(preset):
    values = planted((3, 2))[0]
    assert fit_subtypes({}, preset) is None
    assert fit_subtypes(named(values), preset) is None
    assert fit_subtypes(named(values[[0] * 20]), preset) is None
    assert fit_subtypes(named(values[[0, 4] * 10]), preset).count == 2


def test_a_missing_feature_or_centre_is_refused():
    subtypes = fit_subtypes(named(planted((6, 4))[0]), "default")
    with pytest.raises(InputError, match="lacks"):
        subtypes.assign({"f0": 1})
    content = subtypes.model_dump()
    content["features"]["f3"]["centres"] = [0]
    with pytest.raises(InputError, match="one centre for each subtype"):
        validated(Subtypes, content, "rules.json", "Fit again")
