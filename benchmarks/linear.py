"""LSVI-UCB on one core, against Numba loops with the same statistics and rank-one updates."""

import functools

import numba
import numpy as np

import qgap_jax as qg
from benchmarks.lane import make_jit_workload
from benchmarks.timing import (
    Workload,
    make_run_workload,
    measure_ns_per_step,
    print_header,
    print_row,
)

AGENT = qg.LSVIUCB(c=0.1, form="remaining")
# (H, S, A, d).
SHAPES = [
    (5, 20, 4, 6),
    (5, 200, 4, 20),
    (4, 50, 10, 10),
    (5, 100, 5, 64),
    (2, 5, 2, 3),
    (10, 30, 3, 13),
    (3, 1000, 2, 8),
    (3, 25, 40, 5),
    (4, 60, 3, 37),
]
_SEED_COUNT = 10
_MULTIPLICATION_COUNT = 5 * 10**8  # of one seed, approximately


def multiply_by_rows(matrix, vector, output):
    for i in range(matrix.shape[0]):
        total = 0.0
        for j in range(matrix.shape[1]):
            total += matrix[i, j] * vector[j]
        output[i] = total


def multiply_by_columns(transposed, vector, output):
    output[:] = 0
    for j in range(transposed.shape[0]):
        coefficient = vector[j]
        for i in range(transposed.shape[1]):
            output[i] += transposed[j, i] * coefficient


def multiply_with_blas(matrix, vector, output):
    np.dot(matrix, vector, output)


def compile_loop(multiply, *, fastmath=False, transpose_features=False):
    """Return a Numba loop of `AGENT`, which runs one seed and returns its visit counts.

    Args:
        multiply: the matrix-vector product.
        fastmath: whether LLVM may reorder sums, and so vectorise them.
        transpose_features: whether products with the feature table are vectorised over its rows.
    """
    jit = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy")
    multiply = jit(multiply)
    multiply_features = jit(multiply_by_columns) if transpose_features else multiply
    c = AGENT.c

    @jit
    def run_loop(rewards, initial_cdf, cdf, features, generator, episodes):
        H, S, A = rewards.shape
        d = features.shape[2]
        rows = features.reshape(S * A, d)
        table = rows.T.copy() if transpose_features else rows
        inverse, variances = np.empty((H, d, d)), np.empty((H, S * A))
        for h in range(H):
            inverse[h], variances[h] = np.eye(d), (rows**2).sum(axis=1)
        y, B = np.zeros((H, d)), np.zeros((H, d, S))
        q, values, visits = np.empty((H, S * A)), np.zeros((H + 1, S)), np.zeros((H, S, A))
        moments, w, u, products = np.empty(d), np.empty(d), np.empty(d), np.empty(S * A)

        for _ in range(episodes):
            for h in range(H - 1, -1, -1):
                multiply(B[h], values[h + 1], moments)
                for i in range(d):
                    moments[i] += y[h, i]
                multiply(inverse[h], moments, w)
                multiply_features(table, w, products)
                cap = float(H - h)
                beta = c * d * cap
                for i in range(S * A):
                    q[h, i] = min(cap, products[i] + beta * np.sqrt(variances[h, i]))
                for s in range(S):
                    best = q[h, s * A]
                    for a in range(1, A):
                        best = max(best, q[h, s * A + a])
                    values[h, s] = best

            s = np.searchsorted(initial_cdf[:-1], generator.random(), side="right")
            for h in range(H):
                a = np.argmax(q[h, s * A : (s + 1) * A])
                next_s = np.searchsorted(cdf[h, s, a, :-1], generator.random(), side="right")
                visits[h, s, a] += 1
                phi = features[s, a]
                multiply(inverse[h], phi, u)
                denominator = 1.0
                for i in range(d):
                    denominator += phi[i] * u[i]
                    y[h, i] += phi[i] * rewards[h, s, a]
                    B[h, i, next_s] += phi[i]
                gain = 1 / denominator
                for i in range(d):
                    scaled = gain * u[i]
                    for j in range(d):
                        inverse[h, i, j] -= scaled * u[j]
                multiply_features(table, u, products)
                for i in range(S * A):
                    variances[h, i] -= gain * products[i] ** 2
                s = next_s
        return visits

    return run_loop


def bind_mdp(run_loop, mdp):
    """Return `run_loop` as a function of the episode count, on `mdp`."""
    tables = mdp.rewards, mdp.initial.cumsum(), mdp.transitions.cumsum(axis=-1), mdp.features
    return functools.partial(run_loop, *map(np.array, tables), np.random.default_rng(0))


def assert_same_visits(run_loop):
    """Check that `run_loop` makes the visits of `AGENT`, on an MDP without randomness."""
    mdp = qg.random_mdp(3, 6, 3, successors=1)
    # With this d and c, the bonus is large enough to affect the visits.
    features = np.random.default_rng(0).uniform(-0.15, 0.15, (6, 3, 40))
    mdp = qg.MDP(mdp.rewards, mdp.transitions, initial=0)
    mdp = mdp.with_features(features, check_linearity=False)
    result = qg.run(AGENT, mdp, 300, 1, device="cpu", progress=False, ties="first")
    np.testing.assert_array_equal(bind_mdp(run_loop, mdp)(300), result.visits[0, 0, 0])


def benchmark_lsvi_ucb():
    """Nanoseconds per step of LSVI-UCB, and of a plain Numba loop and three optimised ones."""
    loops = {
        "Numba": compile_loop(multiply_by_rows),
        "fastmath": compile_loop(multiply_by_rows, fastmath=True),
        "BLAS": compile_loop(multiply_with_blas),
        "fastmath, transposed": compile_loop(
            multiply_by_rows, fastmath=True, transpose_features=True
        ),
    }
    for run_loop in loops.values():
        assert_same_visits(run_loop)
    print_header(
        "(H, S, A, d)", "qgap_jax", *loops, "x Numba", "x fastest loop", "run_episodes / run"
    )
    for shape in SHAPES:
        horizon, states, actions, d = shape
        mdp = qg.random_mdp(horizon, states, actions, feature_dimension=d)
        overhead_count = 1000  # the cost of the rest of a step, in multiplications
        episodes = _MULTIPLICATION_COUNT // (horizon * (2 * states * actions * d + overhead_count))
        workloads = [
            Workload(functools.partial(bind_mdp(run_loop, mdp), episodes), episodes * horizon)
            for run_loop in loops.values()
        ]
        run_ns, *loop_ns = measure_ns_per_step(
            make_run_workload(AGENT, mdp, episodes, _SEED_COUNT), *workloads
        )
        parallel_ns, jit_ns = measure_ns_per_step(  # both on all cores
            make_run_workload(AGENT, mdp, episodes, _SEED_COUNT, workers=None),
            make_jit_workload(qg.Lane(AGENT, mdp, ties="first"), episodes, _SEED_COUNT),
        )
        speedups = loop_ns[0] / run_ns, min(loop_ns) / run_ns
        print_row(shape, run_ns, *loop_ns, *speedups, jit_ns / parallel_ns)
