"""Where things are within a study's folder."""

from nnunet_ext.tasks import Task

DATASET_ID = 1
TEST, UNLABELLED = "test", "unlabelled"
RESULTS = "results.md"
TABLES = "tables"
SUBMISSION = "submission.zip"
SUPERSEDED = "superseded"


def dataset_name(task: Task) -> str:
    return f"Dataset{DATASET_ID:03d}_{task.name}"


def raw(dataset: str) -> str:
    return f"nnUNet_raw/{dataset}"


def model(dataset: str, trainer: str, network: str) -> str:
    return f"nnUNet_results/{dataset}/{trainer}__nnUNetPlans__{network}"


def pipeline(method: str) -> str:
    return f"pipelines/{method}"


def external(cohort: str) -> str:
    return f"external/{cohort}"


def external_scans(cohort: str) -> str:
    """Absent if no case is independent of the training data."""
    return f"{external(cohort)}/scans"


def overlap(cohort: str) -> str:
    return f"{external(cohort)}/overlap.json"


def predictions(cohort: str, method: str) -> str:
    return f"predictions/{cohort}/{method}"


def evaluation(cohort: str, method: str) -> str:
    return f"evaluations/{cohort}/{method}"


def cost(network: str) -> str:
    return f"costs/{network}.json"
