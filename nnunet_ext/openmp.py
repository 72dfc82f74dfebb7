"""How long torch's OpenMP threads busy-wait before they sleep."""

import os

# libgomp's default, 300,000 iterations, lasts milliseconds. On shared cores, a thread then spends its time
# slice waiting for a descheduled one, at every operation. With 0, wake-up latency slows an idle machine.
SPIN_COUNT = "1000"


def get_openmp_variables() -> dict[str, str]:
    """Return the environment variables that limit busy-waiting. The user's own values take precedence."""
    if os.environ.get("OMP_WAIT_POLICY"):  # GOMP_SPINCOUNT would override it
        return {}
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT") or SPIN_COUNT}
