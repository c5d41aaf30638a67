"""The intermediate representation: graphs of pure scalar operations.

Nodes are hash-consed, so equal operations are the same object, and operations on constants are
folded. Every operation is defined for all the operands that it can receive, so a node may be
computed early, twice, or speculatively.
"""

import enum
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qgap_jax.compiler.errors import InvalidIRError
from qgap_jax.compiler.variables import Buffer, MemorySpace, Variable, VariableKind

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)
FLOAT = np.dtype(np.float64)
WORD = np.dtype(np.uint64)


class Op(enum.Enum):
    """The operation of a node. `verifier` specifies the operands and the attribute of each."""

    CONSTANT = enum.auto()
    INPUT = enum.auto()  # reads a variable
    LOAD = enum.auto()  # reads a buffer at an index that is in bounds
    LOAD_ADDRESS = enum.auto()  # reads memory at operands[0] + operands[1] + displacement

    # Integers wrap around.
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    NEG = enum.auto()
    # Integers round towards 0. The operands never cause a division by 0 or an overflow.
    DIV = enum.auto()
    REM = enum.auto()

    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    NOT = enum.auto()
    # The shift is less than the bit width. A right shift of a signed type is arithmetic.
    SHL = enum.auto()
    SHR = enum.auto()

    LT = enum.auto()
    LE = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()  # true if either operand is NaN
    UNORDERED = enum.auto()  # whether either operand is NaN

    SELECT = enum.auto()  # (condition, true value, false value)
    BRANCH = enum.auto()  # a select whose true value is unlikely, and is computed only if needed

    CONVERT = enum.auto()  # never to a boolean; a float is in the range of the target integer type
    BITCAST = enum.auto()

    # Correctly rounded functions of floats.
    SQRT = enum.auto()
    ABS = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    RINT = enum.auto()
    FMA = enum.auto()  # operands[0] * operands[1] + operands[2], rounded once

    CALL = enum.auto()  # a function of the C math library, in float64

    # See `make_loop`.
    WHILE = enum.auto()
    LOOP_CARRY = enum.auto()
    LOOP_RESULT = enum.auto()

    __hash__ = object.__hash__  # faster than that of `Enum`, which every new node would call


COMPARISON_OPS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE, Op.UNORDERED})


class ConstantBits(NamedTuple):
    """The attribute of `Op.CONSTANT`. Unlike values, bits distinguish 0.0 from -0.0."""

    data: bytes


class Displacement(NamedTuple):
    """The attribute of `Op.LOAD_ADDRESS`: the constant part of the address."""

    byte_count: int


class LibraryFunction(NamedTuple):
    """The attribute of `Op.CALL`."""

    name: str


class BranchId:
    """The attribute of `Op.BRANCH`. Nodes with the same instance share one conditional jump."""


class LoopId:
    """The attribute of `Op.WHILE`. Each loop has its own instance."""


class LoopSlot(NamedTuple):
    """The attribute of `Op.LOOP_CARRY` and `Op.LOOP_RESULT`: one of the values of a loop."""

    loop: LoopId
    position: int


type Attribute = (
    ConstantBits
    | Variable
    | Buffer
    | Displacement
    | LibraryFunction
    | BranchId
    | LoopId
    | LoopSlot
    | None
)
type Dependency = Variable | Buffer | LoopId


class Node:
    """One operation and its result. Create nodes with `make_node`, and compare them with `is`.

    Attributes:
        op: the operation.
        dtype: the type of the result.
        operands: the nodes that it reads.
        attribute: its static argument, whose type depends on `op`. The properties below return it
            with that type, and raise `InvalidIRError` on a node with another operation.
        dependencies: the variables, mutable buffers and enclosing loops that it depends on,
            directly or through its operands.
    """

    __slots__ = ("__weakref__", "attribute", "dependencies", "dtype", "op", "operands")

    def __init__(
        self, op: Op, dtype: np.dtype, operands: tuple["Node", ...], attribute: Attribute
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.operands = operands
        self.attribute = attribute

        dependencies: frozenset[Dependency] = frozenset()
        dependencies = dependencies.union(*(operand.dependencies for operand in operands))
        if op is Op.INPUT:
            dependencies |= {self.variable}
        elif op is Op.LOAD and self.buffer.space.is_mutable:
            dependencies |= {self.buffer}
        elif op is Op.LOOP_CARRY:
            dependencies |= {self.loop_slot.loop}
        elif op is Op.WHILE:
            dependencies -= {self.loop_id}
        self.dependencies: frozenset[Dependency] = dependencies

    @property
    def is_constant(self) -> bool:
        """Whether its operation is `Op.CONSTANT`."""
        return self.op is Op.CONSTANT

    @property
    def value(self) -> Any:
        """The NumPy scalar of a constant, and None for any other node."""
        if not self.is_constant:
            return None
        return np.frombuffer(self._get_attribute(ConstantBits).data, self.dtype)[0]

    @property
    def variable(self) -> Variable:
        """The variable that an `Op.INPUT` reads."""
        return self._get_attribute(Variable)

    @property
    def buffer(self) -> Buffer:
        """The buffer that an `Op.LOAD` reads."""
        return self._get_attribute(Buffer)

    @property
    def displacement(self) -> int:
        """The constant part of the address of an `Op.LOAD_ADDRESS`, in bytes."""
        return self._get_attribute(Displacement).byte_count

    @property
    def function_name(self) -> str:
        """The library function of an `Op.CALL`."""
        return self._get_attribute(LibraryFunction).name

    @property
    def branch_id(self) -> BranchId:
        """The identity of the jump of an `Op.BRANCH`."""
        return self._get_attribute(BranchId)

    @property
    def loop_id(self) -> LoopId:
        """The identity of an `Op.WHILE`."""
        return self._get_attribute(LoopId)

    @property
    def loop_slot(self) -> LoopSlot:
        """The loop value that an `Op.LOOP_CARRY` or an `Op.LOOP_RESULT` stands for."""
        return self._get_attribute(LoopSlot)

    @property
    def is_inside_loop(self) -> bool:
        """Whether it depends on a loop's carry, and so has no value outside that loop."""
        return any(isinstance(dependency, LoopId) for dependency in self.dependencies)

    def depends_on(self, *kinds: VariableKind) -> bool:
        """Return whether it depends on a variable of one of `kinds`."""
        return any(
            isinstance(dependency, Variable) and dependency.kind in kinds
            for dependency in self.dependencies
        )

    def depends_only_on(self, kinds: Collection[VariableKind]) -> bool:
        """Return whether all its dependencies are variables of `kinds`."""
        return all(
            isinstance(dependency, Variable) and dependency.kind in kinds
            for dependency in self.dependencies
        )

    def _get_attribute[T](self, attribute_type: type[T]) -> T:
        if not isinstance(self.attribute, attribute_type):
            raise InvalidIRError(f"{self} has no attribute of type {attribute_type.__name__}")
        return self.attribute

    def __repr__(self) -> str:
        if self.attribute is None:
            return f"<{self.op.name} {self.dtype}>"
        return f"<{self.op.name} {self.dtype} {self.attribute}>"


_node_cache: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def make_node(
    op: Op, dtype: np.dtype, operands: Sequence[Node] = (), attribute: Attribute = None
) -> Node:
    """Return the unique node with these fields, or a simpler node that has the same value."""
    operands = tuple(operands)
    if operands:
        simplified = _simplify_node(op, dtype, operands, attribute)
        if simplified is not None:
            return simplified
    key = (op, dtype, operands, attribute)
    node = _node_cache.get(key)
    if node is None:
        node = Node(op, dtype, operands, attribute)
        _node_cache[key] = node
    return node


def make_constant(value: ArrayLike, dtype: DTypeLike) -> Node:
    """Return the constant node of the scalar `value`, cast to `dtype`."""
    bits = ConstantBits(np.asarray(value).astype(dtype).tobytes())
    return make_node(Op.CONSTANT, np.dtype(dtype), attribute=bits)


def make_input(variable: Variable) -> Node:
    """Return the node that reads `variable`."""
    return make_node(Op.INPUT, variable.dtype, attribute=variable)


def make_load(buffer: Buffer, index: Sequence[Node]) -> Node:
    """Return the node that reads `buffer[index]`. The index must be in bounds."""
    return make_node(Op.LOAD, buffer.dtype, index, buffer)


TRUE = make_constant(True, BOOL)
FALSE = make_constant(False, BOOL)


def apply_op(op: Op, *operands: Node | float) -> Node:
    """Apply `op` to operands of one dtype. Python numbers take the dtype of the first node."""
    nodes = _promote_numbers(operands)
    return make_node(op, BOOL if op in COMPARISON_OPS else nodes[0].dtype, nodes)


def make_select(condition: Node, on_true: Node | float, on_false: Node | float) -> Node:
    """Return the node of `on_true if condition else on_false`. One value may be a number."""
    values = _promote_numbers((on_true, on_false))
    return make_node(Op.SELECT, values[0].dtype, (condition, *values))


def make_convert(node: Node, dtype: DTypeLike) -> Node:
    """Return the value of `node` converted to `dtype`, under the restrictions of `Op.CONVERT`."""
    return make_node(Op.CONVERT, np.dtype(dtype), (node,))


def make_bitcast(node: Node, dtype: DTypeLike) -> Node:
    """Return the bits of `node` reinterpreted as `dtype`, which has the same size."""
    return make_node(Op.BITCAST, np.dtype(dtype), (node,))


def make_branch(condition: Node, on_true: Sequence[Node], on_false: Sequence[Node]) -> list[Node]:
    """Select between two lists of nodes with one jump, which skips `on_true` if it can."""
    branch_id = BranchId()
    return [
        make_node(Op.BRANCH, true_value.dtype, (condition, true_value, false_value), branch_id)
        for true_value, false_value in zip(on_true, on_false, strict=True)
    ]


class LoopOperands(NamedTuple):
    """The operands of an `Op.WHILE`, in order."""

    condition: Node  # whether to run another iteration
    initial_values: Sequence[Node]
    carry: Sequence[Node]  # the `Op.LOOP_CARRY` nodes, which are the values inside the loop
    next_values: Sequence[Node]


def make_loop(
    initial_values: Sequence[Node], build_body: Callable[[list[Node]], tuple[Node, list[Node]]]
) -> list[Node]:
    """Build a while loop.

    Args:
        initial_values: the carry before the first iteration.
        build_body: maps the carry to the loop's condition and the next carry.

    Returns:
        The carry after the last iteration, as `Op.LOOP_RESULT` nodes.
    """
    loop_id = LoopId()
    carry = [
        make_node(Op.LOOP_CARRY, node.dtype, attribute=LoopSlot(loop_id, position))
        for position, node in enumerate(initial_values)
    ]
    condition, next_values = build_body(carry)
    loop = make_node(Op.WHILE, BOOL, (condition, *initial_values, *carry, *next_values), loop_id)
    return [make_node(Op.LOOP_RESULT, node.dtype, (loop,), node.loop_slot) for node in carry]


def split_loop_operands(loop: Node) -> LoopOperands:
    """Return the operands of the `Op.WHILE` node `loop` by name."""
    condition, *values = loop.operands
    count = len(values) // 3
    return LoopOperands(
        condition=condition,
        initial_values=values[:count],
        carry=values[count : 2 * count],
        next_values=values[2 * count :],
    )


def topological_sort[T](
    roots: Iterable[T],
    get_children: Callable[[T], Iterable[T]] = operator.attrgetter("operands"),
) -> list[T]:
    """List `roots` and their descendants in depth-first post-order.

    Args:
        roots: nodes, or any hashable items that `get_children` accepts.
        get_children: returns the items that must precede an item.

    Returns:
        Each reachable item once, after its children.
    """
    order: list[T] = []
    visited: set[T] = set()
    path: list[T] = []
    # An explicit stack, because a graph can be deeper than Python's recursion limit.
    stack: list[Iterator[T]] = [iter(roots)]
    while stack:
        for child in stack[-1]:
            if child not in visited:
                visited.add(child)
                path.append(child)
                stack.append(iter(get_children(child)))
                break
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def _promote_numbers(values: Sequence[Node | float]) -> list[Node]:
    """Replace Python numbers by constants with the dtype of the first node among `values`."""
    dtype = next(value.dtype for value in values if isinstance(value, Node))
    return [value if isinstance(value, Node) else make_constant(value, dtype) for value in values]


_FOLDING_FUNCTIONS: dict[Op, Callable[..., ArrayLike]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.UNORDERED: lambda x, y: np.isnan(x) | np.isnan(y),
    Op.CONVERT: lambda x: x,  # `make_constant` casts the result
    Op.SQRT: np.sqrt,
    Op.ABS: np.abs,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.RINT: np.rint,
}


def _simplify_node(
    op: Op, dtype: np.dtype, operands: tuple[Node, ...], attribute: Attribute
) -> Node | None:
    """Return a simpler node with the same value, or None if no rewrite applies."""
    if op in (Op.SELECT, Op.BRANCH):
        return _simplify_select(*operands)
    if op in (Op.CONVERT, Op.BITCAST) and operands[0].dtype == dtype:
        return operands[0]
    if all(operand.is_constant for operand in operands):
        return _fold_constants(op, dtype, [operand.value for operand in operands], attribute)
    if op in (Op.CONVERT, Op.BITCAST):
        return _merge_casts(op, dtype, operands[0])
    if op in (Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR) and dtype.kind != "f":
        return _apply_identities(op, operands[0], operands[-1])
    return None


def _simplify_select(condition: Node, on_true: Node, on_false: Node) -> Node | None:
    if condition.is_constant:
        return on_true if condition.value else on_false
    return on_true if on_true is on_false else None


def _fold_constants(
    op: Op, dtype: np.dtype, values: list[Any], attribute: Attribute
) -> Node | None:
    if isinstance(attribute, Buffer) and attribute.space is MemorySpace.CONSTANT:
        return make_constant(np.asarray(attribute.data)[tuple(values)], dtype)
    with np.errstate(all="ignore"):
        if op is Op.BITCAST:
            return make_constant(values[0].view(dtype), dtype)
        if op is Op.DIV and dtype.kind == "f":
            return make_constant(values[0] / values[1], dtype)
        if op in _FOLDING_FUNCTIONS:
            return make_constant(_FOLDING_FUNCTIONS[op](*values), dtype)
    return None


def _merge_casts(op: Op, dtype: np.dtype, inner: Node) -> Node | None:
    """Skip an inner cast with the same operation, if it loses no information."""
    if inner.op is not op:
        return None
    source = inner.operands[0].dtype
    is_integer_cast = source.kind in "iu" and inner.dtype.kind in "iu"
    if op is Op.BITCAST or (is_integer_cast and np.can_cast(source, inner.dtype)):
        return make_node(op, dtype, inner.operands)
    return None


def _apply_identities(op: Op, left: Node, right: Node) -> Node | None:
    """Simplify a commutative integer or boolean operation on 0, on 1, or on equal operands."""
    for constant, other in ((left, right), (right, left)):
        if not constant.is_constant:
            continue
        if constant.value == 0:
            return constant if op in (Op.MUL, Op.AND) else other
        if op is Op.MUL and constant.value == 1:
            return other
        if op is Op.AND and constant is TRUE:
            return other
        if op is Op.OR and constant is TRUE:
            return constant
    if left is right and op in (Op.AND, Op.OR):
        return left
    return None
