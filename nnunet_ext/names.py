"""The many spellings of sequences and regions, reduced to one name each."""

import re
from functools import lru_cache

_SEQUENCE_SPELLINGS = {
    "t1n": ["t1", "t1w", "t1 native", "t1 pre"],
    "t1c": ["t1ce", "t1gd", "t1w ce", "t1w gd", "t1 post", "t1 contrast"],
    "t2w": ["t2"],
    "t2f": ["flair", "t2 flair", "t2w flair"],
}
_REGION_SPELLINGS = {
    "WT": ["whole tumor"],
    "TC": ["tumor core"],
    "ET": ["enhancing", "enhancing tumor", "enhancing tissue"],
    "NETC": [
        "ncr",
        "net",
        "ncr/net",
        "necrosis",
        "necrotic core",
        "necrotic tumor core",
        "non-enhancing",
        "non-enhancing tumor",
        "non-enhancing tumor core",
    ],
    "SNFH": ["ed", "edema", "peritumoral edema", "surrounding non-enhancing flair hyperintensity"],
    "RC": ["resection cavity"],
    "CC": ["cyst", "cystic component"],
    "GTV": ["gross tumor volume"],
}


@lru_cache(maxsize=4096)
def simplified(name: str) -> str:
    """Drop what spellings differ by: letter case, separators and British vowels."""
    return re.sub(r"[\W_]", "", name.casefold()).replace("tumour", "tumor").replace("oedema", "edema")


def _by_spelling(spellings: dict[str, list[str]]) -> dict[str, str]:
    return {simplified(other): name for name, others in spellings.items() for other in [name, *others]}


_SEQUENCES = _by_spelling(_SEQUENCE_SPELLINGS)
_REGIONS = _by_spelling(_REGION_SPELLINGS)


def sequence_name(spelling: str) -> str:
    """`T1Gd` gives `t1c`, and `FLAIR` gives `t2f`. An unknown sequence keeps its simplified name."""
    name = simplified(spelling.replace("*", "star"))
    return _SEQUENCES.get(name, name)


def region_name(spelling: str) -> str:
    """`NCR` gives `NETC`, and `whole tumour` gives `WT`. An unknown region keeps its simplified name."""
    return _REGIONS.get(simplified(spelling), simplified(spelling))
