"""The coverage of the default intervals, marks and p-values, for tuned agents with ten seeds.

Each case runs a large pool of lanes, which defines the true values. Samples of the pool then go
through the public functions.
"""

import itertools
import warnings

import numpy as np
import xarray as xr
from scipy import stats

import qgap_jax as qg
from benchmarks.timing import print_header, print_row

AGENT_CLASSES = (qg.UCBHoeffding, qg.ULCBHoeffding, qg.RefinedAMB, qg.AMB)
BONUS_SCALES = [0.003, 0.01, 0.03, 0.1, 0.3]
SEED_COUNT = 10
POOL_SIZE = 1_000  # seeds of one MDP, or instances of a family
TRIAL_COUNT = 400
TARGET = 0.92
LANE_DIMS = ("agent", "instance", "seed", "episode")


def benchmark_coverage():
    """The percentage of 400 samples of ten seeds in which each statement at 95% is true."""
    rng = np.random.default_rng(0)
    default_rates = []
    print_header(
        "MDP", "K", "Outliers", "Median", "Differences", "Unpaired", "p-values", "Best marked",
        "Equal marked", "`mean`", "`iqm`",
    )  # fmt: skip
    for name, mdp, episodes in list_cases():
        pool = run_tuned_agents(mdp, episodes)
        outliers = np.mean(pool > 3 * np.median(pool, axis=(1, 2), keepdims=True), axis=(1, 2))
        rates = [measure_intervals(pool, "median", rng), *measure_comparisons(pool, rng)]
        other_rates = [measure_intervals(pool, statistic, rng) for statistic in ("mean", "iqm")]
        print_row(name, f"{episodes:,}", *map(format_rate, [outliers.max(), *rates, *other_rates]))
        default_rates += rates

    print_header("Exponent", "Units", "Median", "`mean`")
    for name, units, median_rate, mean_rate in measure_scaling(rng):
        print_row(name, units, format_rate(median_rate), format_rate(mean_rate))
        default_rates.append(median_rate)
    print(f"\nThe minimum coverage of a default is {min(default_rates):.1%}.")
    if min(default_rates) < TARGET:
        raise SystemExit(f"That is below the target of {TARGET:.0%}.")


def format_rate(rate):
    return f"{100 * rate:.0f}"


def list_cases():
    cases = [
        (f"Random (2, 3, 3), seed {i}", qg.random_mdp(2, 3, 3, seed=i), 20_000) for i in range(5)
    ]
    return [
        *cases,
        ("Random (5, 5, 5)", qg.random_mdp(5, 5, 5), 5_000),
        ("The same, noisy", qg.random_mdp(5, 5, 5, noise="bernoulli"), 5_000),
        ("RiverSwim", qg.river_swim(), 5_000),
        ("DeepSea, size 5", qg.deep_sea(5), 5_000),
        ("Grid world, 3 x 3", qg.grid_world(3, 3, horizon=8), 5_000),
        ("Random (2, 3, 3), 10 instances", qg.random_mdp(2, 3, 3, POOL_SIZE), 5_000),
    ]


def tune_agents(mdp, episodes):
    grid = [qg.sweep(agent_class, c=BONUS_SCALES) for agent_class in AGENT_CLASSES]
    with warnings.catch_warnings(action="ignore"):  # the best value may lie on the edge of the grid
        return qg.tune(grid, mdp, episodes, progress=False)


def run_pool(agents, mdp, episodes):
    seed_count = POOL_SIZE if mdp.instances == 1 else SEED_COUNT
    return qg.run(agents, mdp, episodes, seed_count, record=["regret"], progress=False)


def run_tuned_agents(mdp, episodes):
    """Final regret by (agent, instance, seed). A family is tuned on ten other instances."""
    tuning_mdp = mdp if mdp.instances == 1 else qg.random_mdp(*mdp.shape, 10, seed=1)
    return run_pool(tune_agents(tuning_mdp, episodes), mdp, episodes).regret.values[..., -1]


def draw_sample(pool, rng, unit_count=SEED_COUNT):
    """Seeds of one MDP, or instances of a family, drawn with replacement."""
    axis = 2 if pool.shape[1] == 1 else 1
    return pool.take(rng.integers(pool.shape[axis], size=unit_count), axis=axis)


def make_result(values):
    """A result from (agent, instance, seed, episode)."""
    coords = {"agent": [f"a{i}" for i in range(len(values))]}
    coords["episode"] = np.arange(1, values.shape[-1] + 1)
    return xr.Dataset({"regret": (LANE_DIMS, values)}, coords)


def get_units(pool, centre=np.median):
    """(agent, unit): the seeds of one MDP, or each instance's statistic."""
    return pool[:, 0] if pool.shape[1] == 1 else centre(pool, axis=2)


def measure_intervals(pool, statistic, rng):
    """The coverage of `intervals` for the agent with the lowest. An episode is a trial."""
    centre = {
        "median": np.median,
        "mean": np.mean,
        "iqm": lambda values, axis: stats.trim_mean(values, 0.25, axis=axis),
    }[statistic]
    truth = centre(get_units(pool, centre), axis=1)[:, None]
    samples = np.stack([draw_sample(pool, rng) for _ in range(TRIAL_COUNT)], axis=-1)
    limits = qg.intervals(make_result(samples), statistic)
    return is_covered(limits.low.values, limits.high.values, truth).mean(axis=1).min()


def is_covered(low, high, truth):
    tolerance = 1e-9 * (1 + np.abs(truth))  # the mean of equal runs is rounded
    return (low - tolerance <= truth) & (truth <= high + tolerance)


def measure_comparisons(pool, rng):
    """The rates at which the statements of `compare` and `rank` are true."""
    units = get_units(pool)
    medians = np.median(units, axis=1)
    first, second = np.transpose(list(itertools.combinations(range(len(pool)), 2)))
    paired_truth = np.median(units[first] - units[second], axis=1)
    unpaired_truth = medians[first] - medians[second]
    most_skewed = np.argmax(units.mean(axis=1) / np.maximum(medians, 1e-12))
    unit_axis = 1 if pool.shape[1] == 1 else 0

    outcomes = []
    for _ in range(TRIAL_COUNT):
        sample = make_result(draw_sample(pool, rng)[..., None])
        paired = qg.compare(sample)

        # Each agent has ten units of its own.
        draws = [draw_sample(pool, rng)[agent] for agent in range(len(pool))]
        disjoint_rows = []
        for agent, draw in enumerate(draws):
            blocks = [np.full_like(draw, np.nan)] * len(pool)
            blocks[agent] = draw
            disjoint_rows.append(np.concatenate(blocks, axis=unit_axis))
        unpaired = qg.compare(make_result(np.array(disjoint_rows)[..., None]))

        # Four independent samples of one agent: every null hypothesis is true.
        copies = [draw_sample(pool, rng)[most_skewed] for _ in range(len(pool))]
        equal_agents = make_result(np.array(copies)[..., None])
        marks = qg.rank({"sample": sample, "equal": equal_agents})["mark"].to_numpy()
        outcomes.append(
            (
                is_covered(paired["low"], paired["high"], paired_truth).all(),
                is_covered(unpaired["low"], unpaired["high"], unpaired_truth).all(),
                (qg.compare(equal_agents)["p_holm"] > 0.05).all(),
                marks[medians.argmin()] != "",
                marks[len(pool)] != "",
            )
        )
    return np.mean(outcomes, axis=0)


def measure_scaling(rng):
    """For each study: its name, its units, and the coverage with the median and with the mean."""
    episodes = 2_000
    gaps = [0.05, 0.1, 0.2]
    agents = tune_agents(qg.mdp_with_gaps(2, 3, 3, min_gap=0.1, instances=10, seed=1), episodes)
    for instance_count, units in ((1, "10 seeds"), (POOL_SIZE // 5, "10 instances")):
        mdps = [qg.mdp_with_gaps(2, 3, 3, min_gap=gap, instances=instance_count) for gap in gaps]
        pools = [run_pool(agents, mdp, episodes) for mdp in mdps]
        yield "in three chosen gaps", units, *measure_exponents(pools, "min_gap", gaps, rng)

    agents = tune_agents(qg.random_mdp(2, 3, 3, 10, seed=1), episodes)
    lengths = [100, 200, 500, 1_000, 2_000]
    for instance_count, units in ((1, "10 seeds"), (POOL_SIZE // 5, "10 instances")):
        pool = run_pool(agents, qg.random_mdp(2, 3, 3, instance_count), episodes)
        pools = [pool.sel(episode=[length]) for length in lengths]
        yield "in five values of K", units, *measure_exponents(pools, "episodes", lengths, rng)
    yield from measure_unbalanced_scaling(agents, rng)


def measure_unbalanced_scaling(agents, rng):
    """The rows of `measure_scaling` for studies with fewer units at the largest K."""
    lengths = [20, 50, 2_000]
    for instance_count, units in ((1, "40, 40 and 10 seeds"), (200, "40, 40 and 10 instances")):
        pool = run_pool(agents, qg.random_mdp(2, 3, 3, instance_count), lengths[-1])
        pools = [pool.sel(episode=[length]) for length in lengths]
        rates = measure_exponents(pools, "episodes", lengths, rng, unit_counts=[40, 40, 10])
        yield "in three values of K", units, *rates


def measure_exponents(pools, against, x, rng, unit_counts=None):
    """The coverage of `fit_scaling` for the agent with the lowest, by statistic.

    `unit_counts` has the number of seeds or instances at each x, by default ten.
    """
    unit_counts = unit_counts or [SEED_COUNT] * len(x)
    values = np.stack([pool.regret.values[..., -1] for pool in pools], axis=-1)
    draws = [draw_sample(values, rng, max(unit_counts)) for _ in range(TRIAL_COUNT)]
    samples = np.concatenate(draws)
    unit_dim = "seed" if samples.shape[1] == 1 else "instance"
    labels = [f"a{i}" for i in range(len(samples))]  # an agent for each trial of each tuned agent
    results = []
    for index, pool in enumerate(pools):
        mdp_only = pool.drop_dims(["agent", "seed"]).isel(episode=[-1])
        mdp_only = mdp_only.isel(instance=slice(samples.shape[1])).assign_attrs(format_version=1)
        regret = (LANE_DIMS, samples[..., index, None])
        result = mdp_only.assign(regret=regret).assign_coords(agent=labels)
        results.append(result.isel({unit_dim: slice(unit_counts[index])}))

    weights = np.log(x) - np.mean(np.log(x))
    weights /= weights @ weights
    truths = {
        "median": np.median(np.log(get_units(values)) @ weights, axis=1),
        "mean": np.mean(np.log(values.mean(axis=2)) @ weights, axis=1),
    }
    rates = []
    for statistic, truth in truths.items():
        fit = qg.fit_scaling(results, against, bounds=[], statistic=statistic)
        low, high = (fit[name].to_numpy().reshape(TRIAL_COUNT, -1) for name in ("low", "high"))
        rates.append(is_covered(low, high, truth).mean(axis=0).min())
    return rates
