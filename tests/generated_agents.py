"""Seeded random step agents, MDPs and lanes, on which all backends must agree bit for bit.

`python tests/generated_agents.py FIRST LAST` compares the backends on the cases of those seeds.
The CUDA source runs on a GPU if there is one, and otherwise on the host.
"""

import functools
import shutil
import sys
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from emulated_device import H100, EmulatedDevice
from jax import lax

import qgap_jax as qg
from qgap_jax.backends import cpu
from qgap_jax.backends.cuda import driver
from qgap_jax.backends.cuda.device_buffers import DeviceBuffers
from qgap_jax.backends.cuda.launch_config import fit_launch_config
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.compiler.cuda.codegen import KernelSource
from qgap_jax.compiler.lane_lowering import lower_lane
from qgap_jax.lane import state_arrays
from qgap_jax.lane.state_arrays import LaneInputs
from qgap_jax.utils import devices
from qgap_jax.utils.jax_config import use_host_float64

EPISODE_COUNT = 120
LANE_COUNTS = (1, 2, 3, 5, 8, 9, 17, 37)
TABLE = np.linspace(0.1, 1, 8)


class ReversedBounds(NamedTuple):
    lower: float
    upper: float


def to_index(x, size):
    return (abs(x) * 3).astype(jnp.int32) % size


def count_doublings(x, growth):
    """A loop that only ends if `growth`, a hyperparameter, is above 1."""
    return lax.while_loop(lambda c: c[0] < x, lambda c: (c[0] * growth, c[1] + 1), (0.25, 0.0))[1]


# Each maps two finite numbers and a hyperparameter above 1 to a finite number of moderate size.
OPERATIONS = {
    "add": lambda x, y, growth: x + y,
    "multiply_add": lambda x, y, growth: 0.3 * x * y / (1 + abs(x)) + 0.1,
    "divide_by_constant": lambda x, y, growth: (x - y) / 3 / 0.7,
    "add_constants": lambda x, y, growth: x + 0.1 + 0.2,
    "divide_by_root": lambda x, y, growth: x / jnp.sqrt(1 + y**2),
    "minimum": lambda x, y, growth: jnp.minimum(x, y),
    "where": lambda x, y, growth: jnp.where(x > y, x - 1, y),
    "log": lambda x, y, growth: jnp.log(1 + abs(x)) + jnp.log2(1 + abs(y)),
    "exp": lambda x, y, growth: jnp.exp(-jnp.minimum(abs(x), 9)),
    "float32": lambda x, y, growth: (jnp.float32(x) * 0.7 + jnp.float32(y)).astype(float),
    "table": lambda x, y, growth: jnp.asarray(TABLE)[(2 * x).astype(int)],
    "scatter": lambda x, y, growth: jnp.stack([x, y, x]).at[to_index(y, 4)].add(1).sum(),
    "interp": lambda x, y, growth: jnp.interp(x, TABLE[:3] * 9, TABLE[3:6]),
    "cond": lambda x, y, growth: lax.cond(x > y, lambda: x / growth, lambda: y),
    "switch": lambda x, y, growth: lax.switch(to_index(x, 3), [lambda: x, lambda: y, lambda: -y]),
    "scan": lambda x, y, growth: lax.fori_loop(0, 2, lambda i, z: z * 0.6 + y * 0.1, x),
    "while": lambda x, y, growth: count_doublings(jnp.minimum(abs(x), 99), growth),
    "guarded_while": lambda x, y, growth: lax.cond(
        x > 0.5, lambda: count_doublings(9.0, jnp.where(x > 0.5, growth, 1)), lambda: y
    ),
}


def make_expression(rng, allow_loops=True):
    """Return a random function of a list of numbers and of a hyperparameter."""
    names = [name for name in OPERATIONS if allow_loops or "while" not in name]
    steps = [(rng.choice(names), rng.random()) for _ in range(rng.integers(3))]
    first = rng.random()

    def evaluate_expression(inputs, growth):
        value = jnp.asarray(inputs[int(first * len(inputs))], float)
        for name, fraction in steps:
            operand = jnp.asarray(inputs[int(fraction * len(inputs))], float)
            value = OPERATIONS[name](value, operand, growth)
        return jnp.clip(value, -9, 9)

    return evaluate_expression


def list_numbers(tree):
    return [x for leaf in jax.tree.leaves(tree) for x in jnp.ravel(leaf)]


def list_visit_numbers(agent, visit, step):
    numbers = [visit.count, visit.reward, visit.decided, visit.state, visit.action, step.h]
    numbers += [visit.next_state, agent.c, jax.random.bits(visit.key, dtype=jnp.uint8) / 256]
    next_values = list_numbers(visit.next_value)
    numbers += 3 * next_values + list_numbers((visit.memory, visit.next_memory))
    if visit.next_memories is not None:
        memories = jax.tree.leaves(visit.next_memories)[0]
        numbers += list_numbers(memories[to_index(next_values[0], step.states)])
        numbers += [memories.mean()]
    return numbers


def make_agent_class(rng):
    """Return a step agent that has a random subset of the hooks, each with random code."""
    layout = rng.choice(["scalar", "pair", "named", "dict", "vector"])
    has_two_estimates = layout != "scalar" and rng.random() < 0.6
    vector_size = int(rng.integers(2, 6))
    hooks = ["bonus", "extra", "value", "remember", "learns", "reconsiders"]
    expressions = {name: make_expression(rng) for name in [*hooks, "exploration", "threshold"]}
    for name in ("priority", "through_decided"):  # a loop in these takes a slower backend
        expressions[name] = make_expression(rng, allow_loops=False)
    memory_shape = [(), (2,)][rng.integers(2)]
    priority_offset = rng.choice([0, 0, -1e6])

    def evaluate_hook(name, agent, inputs):
        return expressions[name](inputs, agent.growth)

    def make_entry(upper, lower, extra):
        return {
            "scalar": lambda: upper,
            "pair": lambda: (upper, lower),
            "named": lambda: ReversedBounds(lower, upper),
            "dict": lambda: {"upper": upper, "lower": lower, "extra": jnp.full(vector_size, extra)},
            "vector": lambda: jnp.stack([upper, lower, *[extra] * vector_size]),
        }[layout]()

    def get_bounds(entry):
        if layout == "scalar":
            return entry, entry - 1
        if layout == "named":
            return entry.upper, entry.lower
        return (entry["upper"], entry["lower"]) if layout == "dict" else (entry[0], entry[1])

    def get_value_bounds(value):
        return (value["upper"], value["lower"]) if has_two_estimates else (value, value - 0.4)

    def start(self, step):
        return make_entry(step.remaining, 0.0, self.c)

    def learn(self, entry, visit, step):
        inputs = list_visit_numbers(self, visit, step) + list_numbers(entry)
        bonus = self.c * (1 + 0.1 * evaluate_hook("bonus", self, inputs)) / jnp.sqrt(visit.count)
        eta = (step.horizon + 1) / (step.horizon + visit.count)
        upper, lower = get_bounds(entry)
        next_upper, next_lower = get_value_bounds(visit.next_value)
        upper += eta * (visit.reward + next_upper + bonus - upper)
        lower += eta * (visit.reward + next_lower - bonus - lower)
        return make_entry(upper, lower, evaluate_hook("extra", self, inputs))

    def estimate(self, entry):
        upper, lower = get_bounds(entry)
        return {"upper": upper, "lower": lower} if has_two_estimates else upper

    def priority(self, entry):
        return get_bounds(entry)[0] + priority_offset

    def random_priority(self, entry):
        return priority(self, entry) + 0.1 * evaluate_hook("priority", self, list_numbers(entry))

    def value(self, best, step):
        shift = 0.01 * evaluate_hook("value", self, [step.h, *list_numbers(best)])
        return jax.tree.map(lambda x: jnp.minimum(x + shift, step.horizon), best)

    def remember(self, memory, value, visit, step):
        inputs = list_visit_numbers(self, visit, step) + 4 * list_numbers(value)
        return 0.5 * memory + evaluate_hook("remember", self, inputs)

    def learns(self, visit, step):
        number = evaluate_hook("learns", self, list_visit_numbers(self, visit, step))
        return (to_index(number, 3) != 0) & ~visit.decided | (visit.count < 3)

    def reconsiders(self, entry, visit, step):
        inputs = list_visit_numbers(self, visit, step) + list_numbers(entry)
        return to_index(evaluate_hook("reconsiders", self, inputs) + visit.count / 3, 2) == 0

    def through_decided(self, reward, next_value):
        shift = 0.01 * evaluate_hook("through_decided", self, [reward, *list_numbers(next_value)])
        return jax.tree.map(lambda x: reward + x + shift, next_value)

    def threshold(self, value):
        shift = 0.01 * evaluate_hook("threshold", self, list_numbers(value))
        return get_value_bounds(value)[1] + shift

    def exploration(self, episode):
        return 0.6 - episode / 150 + 0.1 * evaluate_hook("exploration", self, [episode, self.c])

    methods = {"start": start, "learn": learn, "estimate": estimate, "priority": priority}
    optional = [
        {"priority": random_priority},
        {"value": value},
        {"remember": remember, "start_memory": lambda self, step: jnp.full(memory_shape, step.h)},
        {"learns": learns},
        {"reconsiders": reconsiders},
        {"through_decided": through_decided},
    ]
    for hook_methods in optional:
        if rng.random() < 0.5:
            methods |= hook_methods
    methods |= [{}, {"exploration": exploration}, *[{"threshold": threshold}] * 2][rng.integers(4)]
    fields = {"__annotations__": {"c": float, "growth": float}, "c": 0.2, "growth": 2.0}
    return type("RandomAgent", (qg.StepAgent,), methods | fields)


def make_mdp(rng):
    horizon = rng.choice([1, 2, 3, 4, 5, 7, 35], p=[0.1, 0.2, 0.25, 0.2, 0.12, 0.1, 0.03])
    state_count = rng.choice([1, 2, 3, 5, 9])
    action_count = rng.choice([1, 2, 3, 4, 5, 9, 17], p=[0.05, 0.3, 0.3, 0.15, 0.12, 0.06, 0.02])
    shape = (rng.integers(1, 4), rng.choice([1, horizon]), state_count, action_count)
    transitions = rng.random((*shape, state_count))
    if rng.random() < 0.5:
        transitions *= transitions >= np.quantile(transitions, 0.5, axis=-1, keepdims=True)
    available = rng.random(shape) < rng.choice([0.6, 1])
    available[..., -1] |= ~available.any(axis=-1)
    rewards = rng.random(transitions.shape if rng.random() < 0.25 else shape).round(1)
    reward_axes = "ihsan"[: rewards.ndim]
    return qg.MDP.from_arrays(
        rewards,
        transitions / transitions.sum(axis=-1, keepdims=True),
        axes="ihsan",
        reward_axes=reward_axes,
        horizon=horizon,
        available=available,
        available_axes="ihsa",
        noise=rng.choice([None, "bernoulli"]),
    )


def make_lane_inputs(rng, lane, lane_count):
    local_instances = rng.integers(len(lane.environment.gap), size=lane_count).astype(np.int32)
    hyperparameters = rng.uniform([0.02, 1.5], [0.4, 3], (lane_count, 2))
    seeds = rng.integers(2**63, size=lane_count, dtype=np.uint64)
    return LaneInputs(
        hyperparameters, seeds, local_instances.astype(np.uint64), local_instances, lane.environment
    )


def run_with_reload(load_batch):
    """Return the initial state, and the curves and state after a run that is reloaded halfway."""
    lane_batch = load_batch(None)
    arrays = {f"initial {name}": x for name, x in lane_batch.get_state().items()}
    lane_batch.run_episodes(0, [1, EPISODE_COUNT // 2])
    lane_batch = load_batch(lane_batch.get_state())
    return (
        arrays
        | lane_batch.run_episodes(EPISODE_COUNT // 2, [EPISODE_COUNT - 1, EPISODE_COUNT])
        | lane_batch.get_state()
    )


def compare_backends(seed, case_count=4):
    """Assert that the CPU kernel and the CUDA source give the portable backend's bits.

    Args:
        seed: draws the agent, the MDP and the options of the lane.
        case_count: how many lane batches to run, each with its own size and lane inputs.
    """
    rng = np.random.default_rng(seed)
    lane = qg.Lane(
        make_agent_class(rng)(),
        make_mdp(rng),
        regret=rng.choice(["gaps", "gaps", "policy", "realised"]),
        record=[name for name in ("switches", "estimation_error") if rng.random() < 0.3],
        ties=rng.choice(["random", "first"]),
    )
    lane_counts = rng.choice(LANE_COUNTS, case_count, replace=False).tolist()
    with (
        use_host_float64(),
        mock.patch.object(cpu, "get_vector_width", return_value=int(rng.choice([4, 8]))),
    ):
        abstract_state = state_arrays.get_abstract_state(lane)
        portable = PortableBackend(lane, abstract_state, gpu=False).compile(
            max(lane_counts), len(lane.environment.gap)
        )
        cpu_kernel = cpu.LLVMBackend(lane, abstract_state).executable
        source = KernelSource(lower_lane(lane, abstract_state))
    layout = source.make_layout(rng.choice(["shared", "split", "global"]), use_64bit_counts=False)
    device = driver.get_worker_device(0) if devices.list_gpus() else EmulatedDevice(H100)
    if layout.shared_bytes > device.limits.max_shared_bytes_per_block:
        layout = source.make_layout("global", use_64bit_counts=False)

    for lane_count in lane_counts:
        lane_inputs = make_lane_inputs(rng, lane, lane_count)
        launch_config = fit_launch_config(
            source, lane_count, device.limits._replace(multiprocessor_count=1), layout
        )
        loaders = {"the CPU kernel": functools.partial(cpu_kernel.load, lane_inputs, worker=0)}
        if devices.list_gpus() or shutil.which("g++"):
            loaders["the CUDA source"] = functools.partial(
                DeviceBuffers, source, device, launch_config, lane_inputs
            )
        expected = run_with_reload(functools.partial(portable.load, lane_inputs, worker=0))
        assert not expected["tally/faults"].any()
        for backend_name, load_batch in loaders.items():
            actual = run_with_reload(load_batch)
            assert actual.keys() == expected.keys()
            for name, table in expected.items():
                message = f"{name} of {backend_name}, with seed={seed} and {lane_count} lanes"
                np.testing.assert_array_equal(actual[name], table, err_msg=message, strict=True)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            compare_backends(seed)
            print(seed, "agrees", flush=True)
        except Exception as error:
            print(seed, "FAILS:", repr(error)[:400], flush=True)
        jax.clear_caches()
