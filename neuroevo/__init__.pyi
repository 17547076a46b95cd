# The public interface. `__init__.py` reads this list, and so do type checkers and editors.
from neuroevo.base.devices import population_sum as population_sum
from neuroevo.base.errors import UsageError as UsageError
from neuroevo.base.errors import require as require
from neuroevo.base.noise import normal as normal
from neuroevo.data import read_examples as read_examples
from neuroevo.engine.catalog import strategy as strategy
from neuroevo.engine.catalog import task as task
from neuroevo.engine.evolving import evolution as evolution
from neuroevo.engine.scoring import evaluate as evaluate
from neuroevo.engine.scoring import rollout as rollout
from neuroevo.formats.c import to_c as to_c
from neuroevo.formats.nir import from_nir as from_nir
from neuroevo.formats.nir import to_nir as to_nir
from neuroevo.formats.policy_file import load_policy as load_policy
from neuroevo.formats.policy_file import save_policy as save_policy
from neuroevo.kernels.layer import LowRank as LowRank
from neuroevo.kernels.neurons import Neuron as Neuron
from neuroevo.kernels.neurons import spike as spike
from neuroevo.model.actions import Continuous as Continuous
from neuroevo.model.actions import Discrete as Discrete
from neuroevo.model.network import Network as Network
from neuroevo.model.policy import Policy as Policy
from neuroevo.problems.control import control as control
from neuroevo.problems.simulators.task import simulator as simulator
from neuroevo.problems.supervised import classification as classification
from neuroevo.problems.supervised import regression as regression
from neuroevo.problems.task import Task as Task
from neuroevo.runs.folder import load as load
from neuroevo.runs.resuming import resume as resume
from neuroevo.runs.start import evolve as evolve
from neuroevo.runs.sweeping import sweep as sweep
from neuroevo.search.evosax import from_evosax as from_evosax
from neuroevo.search.mirrored import mirrored_es as mirrored_es
from neuroevo.search.strategy import Strategy as Strategy
from neuroevo.search.strategy import schedule as schedule

__version__: str
