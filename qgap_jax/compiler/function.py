"""IR functions: the outputs and stores that a graph of nodes computes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from qgap_jax.compiler.ir import Node, topological_sort
from qgap_jax.compiler.variables import Buffer, Variable


@dataclasses.dataclass(frozen=True)
class Store:
    """The statement `if condition: buffer[index] = value`."""

    buffer: Buffer
    index: tuple[Node, ...]
    value: Node
    condition: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        """All the nodes that it reads."""
        return (*self.index, self.value, self.condition)

    def map_operands(self, replace: Callable[[Node], Node]) -> Self:
        """Return a copy with `replace` applied to each operand."""
        return dataclasses.replace(
            self,
            index=tuple(map(replace, self.index)),
            value=replace(self.value),
            condition=replace(self.condition),
        )


@dataclasses.dataclass(frozen=True)
class AddressedStore:
    """A store of a 64-bit word, `offset + displacement` bytes into the lanes' records.

    The store may be executed unconditionally: where `condition` is false, `offset` is that of the
    dummy lane.
    """

    offset: Node
    displacement: int
    word: Node
    condition: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        """All the nodes that it reads."""
        return (self.offset, self.word, self.condition)

    def map_operands(self, replace: Callable[[Node], Node]) -> Self:
        """Return a copy with `replace` applied to each operand."""
        return dataclasses.replace(
            self,
            offset=replace(self.offset),
            word=replace(self.word),
            condition=replace(self.condition),
        )


@dataclasses.dataclass(frozen=True)
class IRFunction[StoreT: (Store, AddressedStore)]:
    """A function of variables and buffers. All its loads precede all its stores.

    Attributes:
        outputs: the value of each variable that it defines.
        stores: its writes to the lane's buffers.
    """

    outputs: Mapping[Variable, Node]
    stores: Sequence[StoreT] = ()

    @property
    def roots(self) -> list[Node]:
        """The outputs, followed by the operands of the stores."""
        roots = list(self.outputs.values())
        for store in self.stores:
            roots += store.operands
        return roots

    def list_nodes(self) -> list[Node]:
        """Return all its nodes, each after its operands."""
        return topological_sort(self.roots)


type IndexedFunction = IRFunction[Store]  # reads memory with `Op.LOAD`
type AddressedFunction = IRFunction[AddressedStore]  # reads memory with `Op.LOAD_ADDRESS`
