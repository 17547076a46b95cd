import os
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Two devices, so that every test of a run also tests sharding.
jax.config.update("jax_num_cpu_devices", 2)
os.environ.setdefault("NEUROEVO_CACHE", str(Path(tempfile.gettempdir()) / f"neuroevo-test-cache-{os.getuid()}"))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def published():
    """The path of a published data file, which the project does not ship. Skips the test without it."""

    def find(name):
        path = Path(os.environ.get("NEUROEVO_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
        if not path.exists():
            pytest.skip(f"{name} is not in NEUROEVO_TEST_DATA")
        return path

    return find
