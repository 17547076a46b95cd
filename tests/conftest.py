import os
import tempfile
from pathlib import Path

import jax
import jaxlib
import pytest
from hypothesis import settings

from neuroevo.base import advice

CACHE = Path(tempfile.gettempdir()) / f"neuroevo-test-cache-{os.getuid()}"
os.environ.setdefault("NEUROEVO_CACHE", str(CACHE))
os.environ["XDG_STATE_HOME"] = f"{CACHE}-state"  # the record of the code that the user has run

# Tests spend their time compiling tiny programs. These settings halve it, here and in the processes that tests start.
# JAX_DISABLE_MOST_OPTIMIZATIONS=0 XLA_FLAGS= pytest compiles as a user's run does.
CHEAP_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if jaxlib.__version__.startswith("0.10."):  # later series abort on this flag
    CHEAP_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", CHEAP_FLAGS)
UNOPTIMISED = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
jax.config.update("jax_disable_most_optimizations", UNOPTIMISED)

# What one worker has compiled, the others read.
if os.environ["NEUROEVO_CACHE"]:
    jax.config.update("jax_compilation_cache_dir", os.environ["NEUROEVO_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# Two devices, so that every test of a run also tests sharding.
jax.config.update("jax_num_cpu_devices", 2)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_configure(config):
    # A worker may read an entry that another is still writing. It then compiles for itself.
    config.addinivalue_line("filterwarnings", "ignore:Error (reading|writing) persistent compilation cache")


@pytest.fixture
def optimised(monkeypatch):
    """Compiles as a user's run does, for a test that computes for longer than it compiles."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    if os.environ["XLA_FLAGS"] == CHEAP_FLAGS:
        monkeypatch.delenv("XLA_FLAGS")  # for new processes: this one has read it already
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", UNOPTIMISED)


@pytest.fixture(autouse=True)
def exact_tests_are_optimised(request):
    """Which operations XLA fuses decides how they round. CI runs these once more without CHEAP_FLAGS."""
    if request.node.get_closest_marker("exact"):
        request.getfixturevalue("optimised")


@pytest.fixture(autouse=True)
def messages_keep_their_flags():
    """Tests match a message as it is written. tests/base/test_advice.py tests its wording for Python."""
    with advice.command_line():
        yield


@pytest.fixture
def published():
    """The path of a published data file, which the project does not ship. Skips the test without it."""

    def find(name):
        path = Path(os.environ.get("NEUROEVO_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
        if not path.exists():
            pytest.skip(f"{name} is not in NEUROEVO_TEST_DATA")
        return path

    return find
