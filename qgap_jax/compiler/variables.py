"""The data outside an IR function: scalar variables, and buffers in memory."""

import dataclasses
import enum

import numpy as np


class MemorySpace(enum.Enum):
    """The owner of a buffer."""

    LANE = enum.auto()  # one lane's state, and the only space that a function may store to
    ENVIRONMENT = enum.auto()  # a table of the MDP, with a leading instance axis
    CONSTANT = enum.auto()  # an array that is part of the program
    SCRATCH = enum.auto()  # provided by the kernel's loops

    @property
    def is_mutable(self) -> bool:
        """Whether buffers in this space can change while a kernel runs."""
        return self in (MemorySpace.LANE, MemorySpace.SCRATCH)


class TableRole(enum.Enum):
    """The field of `LaneState` or of the agent's tables that a lane's buffer belongs to."""

    VISITS = enum.auto()
    ENTRIES = enum.auto()
    MEMORY = enum.auto()
    VALUE = enum.auto()
    POLICY = enum.auto()
    CANDIDATES = enum.auto()
    DECIDED = enum.auto()
    PROBE_SUMS = enum.auto()
    TIE_KEYS = enum.auto()
    TRANSITION_COUNTS = enum.auto()
    PAIR_COUNTS = enum.auto()  # a planning agent's visit counts
    Q = enum.auto()
    ROUND_COUNTS = enum.auto()  # a federated agent's visit counts of each state
    REGRESSION = enum.auto()  # a linear agent's samples and statistics, and other row-major tables
    VARIANCE = enum.auto()  # what a linear agent's backup stores besides Q
    FEATURES = enum.auto()  # the environment's table, which a target arranges like those of pairs


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in memory.

    Attributes:
        name: unique in `space`. For a lane's buffer it is the key in `state_arrays.flatten_state`,
            and for an environment's it is the field name. The compiler never interprets it.
        space: the owner.
        shape: the logical shape. The target chooses the physical layout.
        dtype: the type of an element.
        role: what a lane's buffer contains. None for all others but the features.
        data: the contents of a constant buffer, and None in the other spaces.
    """

    name: str
    space: MemorySpace
    shape: tuple[int, ...]
    dtype: np.dtype
    role: TableRole | None = None
    data: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)


class VariableKind(enum.Enum):
    """Where a variable's value comes from. The passes use it to decide when a node can run."""

    # Constant for each lane, as in `LaneInputs`.
    HYPERPARAMETER = enum.auto()
    SEED = enum.auto()
    INSTANCE = enum.auto()
    LOCAL_INSTANCE = enum.auto()

    # Loop indices, counted from 0.
    EPISODE = enum.auto()
    STEP = enum.auto()
    STATE = enum.auto()  # in the stages that run for every state
    ACTION = enum.auto()  # in the stages that run for every state and action
    PAIR = enum.auto()  # a S + s, in the same stages
    FEATURE = enum.auto()  # an index along the last axis of a `TableRole.REGRESSION` table
    ITERATION = enum.auto()  # of a loop around a sampler, or over the rows of a regression stage

    # Passed between the stages of an episode.
    ACCUMULATOR = enum.auto()  # the current step's element of a leaf of `Accumulators`
    CARRY = enum.auto()  # a leaf of the `RolloutCarry` before the step
    NEXT_CARRY = enum.auto()  # the leaf with the same index after the step
    TRANSITION = enum.auto()  # any other leaf of `Transition`
    BOOTSTRAP = enum.auto()  # a leaf of the value that is propagated back from the next step
    SUBOPTIMALITY = enum.auto()  # V* - V^pi
    STATE_VALUE = enum.auto()  # a leaf of a state's value in a plan

    # Introduced by hoisting.
    INVARIANT = enum.auto()  # computed once, before the first episode
    NOISE = enum.auto()  # computed before the episode's rollout
    POLICY_OFFSET = enum.auto()  # the memory offset of the policy's action in each state
    VISIT_OFFSET = enum.auto()  # a memory offset that depends only on the transition
    AGGREGATION_OFFSET = enum.auto()  # a memory offset of the state that a step aggregates
    INTERMEDIATE = enum.auto()  # computed by the first part of a stage that was split in two

    # Introduced by the LLVM target.
    SHOULD_UPDATE = enum.auto()  # whether the agent learns from a visit
    IS_PENDING = enum.auto()  # whether a step has a state to aggregate
    LANE_OFFSET = enum.auto()  # of the lane's record, in bytes
    DUMMY_LANE_OFFSET = enum.auto()  # of the record that receives the discarded stores
    FIRST_ELEMENT = enum.auto()  # the state, pair or feature at which a vector starts
    ELEMENT_OFFSET = enum.auto()  # of each element's word from the first element's, in bytes
    RECORDS_ADDRESS = enum.auto()
    UPDATED_RECORDS_ADDRESS = enum.auto()
    READ_ONLY_ADDRESS = enum.auto()
    SCRATCH_ADDRESS = enum.auto()


LANE_CONSTANT_KINDS = frozenset(
    {
        VariableKind.HYPERPARAMETER,
        VariableKind.SEED,
        VariableKind.INSTANCE,
        VariableKind.LOCAL_INSTANCE,
    }
)


@dataclasses.dataclass(frozen=True)
class Variable:
    """A scalar that is an input or an output of an IR function.

    The output of one function is the input of a later one if their variables are equal.

    Attributes:
        kind: where its value comes from.
        dtype: its type.
        index: distinguishes the variables of one kind.
        buffer: for the address of a read-only or scratch buffer, that buffer.
    """

    kind: VariableKind
    dtype: np.dtype
    index: int = 0
    buffer: Buffer | None = None

    @property
    def name(self) -> str:
        """An identifier for generated code and error messages."""
        return f"{self.kind.name.lower()}_{self.index}"


EPISODE = Variable(VariableKind.EPISODE, np.dtype(np.int64))
STEP = Variable(VariableKind.STEP, np.dtype(np.int32))
STATE = Variable(VariableKind.STATE, np.dtype(np.int32))
ACTION = Variable(VariableKind.ACTION, np.dtype(np.int32))
PAIR = Variable(VariableKind.PAIR, np.dtype(np.int32))
FEATURE = Variable(VariableKind.FEATURE, np.dtype(np.int32))
ITERATION = Variable(VariableKind.ITERATION, np.dtype(np.int32))
SUBOPTIMALITY = Variable(VariableKind.SUBOPTIMALITY, np.dtype(np.float64))
