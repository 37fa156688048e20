"""Chooses what to spill: the values that a pass over a row stores for later passes to reload."""

from collections.abc import Mapping
from typing import NamedTuple

from xploss._graph.nodes import Node, ancestry
from xploss._kernels.cpu.operations import cost
from xploss._kernels.cpu.signature import Signature
from xploss._kernels.schedule import RowPass

SpillSlot = str | int
"""Where a spilled value waits: a result not yet written, by name, or a stack buffer, by number."""

_STACK_BUFFERS_BY_DTYPE = {"float32": 4, "float64": 2}
_COST_OF_A_STORE, _COST_OF_A_GATHER = 1.5, 20


class Spills(NamedTuple):
    """The values that one pass over a row reloads from memory, and those that it spills there."""

    reloaded: Mapping[Node, SpillSlot]
    spilled: Mapping[SpillSlot, Node]
    body: list[Node]
    """The nodes that the pass still has to compute."""


def plan_spills(signature: Signature) -> list[Spills]:
    """The spills of each pass. Each slot in turn goes to the value whose reloading saves most."""
    schedule = signature.schedule
    passes, access = schedule.passes, {x.name: x for x in signature.arrays}
    last_pass: dict[SpillSlot, int] = {
        name: index
        for index, row_pass in enumerate(passes)
        for name in row_pass.stores
        if access[name].storage == schedule.dtype
    }
    if signature.has_stack_buffers:
        last_pass = dict.fromkeys(range(_STACK_BUFFERS_BY_DTYPE[schedule.dtype]), len(passes))

    def price(node: Node) -> float:
        if node.op != "operand" or signature.lanes == "tiled":
            return cost(node)
        array = access[node.detail]
        is_gathered = "strided" in (array.along, array.across)
        return _COST_OF_A_GATHER * is_gathered + 2 * (array.storage != node.dtype) + 1

    def work(plan: list[Spills]) -> float:
        return sum(
            len(x.reloaded) + len(x.spilled) * _COST_OF_A_STORE + sum(map(price, x.body))
            for x in plan
        )

    slots: dict[Node, SpillSlot] = {}
    best = _with_slots(passes, slots)
    for slot, last in last_pass.items():
        candidates = [node for node in _handed_on(best) if node.dtype == schedule.dtype]
        plans = [(slots, best)]
        for more in (slots | {node: slot} for node in candidates if node not in slots):
            plan = _with_slots(passes, more)
            if not any(slot in x.reloaded.values() for x in plan[last + 1 :]):
                plans.append((more, plan))
        slots, best = min(plans, key=lambda pair: work(pair[1]))
    return best


def _with_slots(passes: list[RowPass], slots: Mapping[Node, SpillSlot]) -> list[Spills]:
    plan = []
    spilled: dict[Node, SpillSlot] = {}
    for row_pass in passes:
        roots = [*(node.args[0] for node in row_pass.reductions), *row_pass.stores.values()]
        body = ancestry(roots, {*row_pass.invariants, *spilled})
        used = {*roots, *(arg for node in body for arg in node.args)}
        stored = {slots[node]: node for node in body if node in slots}
        plan.append(Spills({n: x for n, x in spilled.items() if n in used}, stored, body))
        spilled |= {node: slot for slot, node in stored.items()}
    return plan


def _handed_on(plan: list[Spills]) -> list[Node]:
    """The candidates for spilling: values of an earlier pass that feed new nodes in a later one."""
    found: dict[Node, None] = {}
    seen: set[Node] = set()
    for *_, body in plan:
        new = (node for node in body if node not in seen)
        found |= dict.fromkeys(arg for node in new for arg in node.args if arg in seen)
        seen.update(body)
    return list(found)
