"""Experiment files: TOML that specifies MDPs, agents and the size of a run."""

import contextlib
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from qgap_jax import tuning
from qgap_jax.agents.base import Agent
from qgap_jax.analysis.options import ReportOptions, validate_epsilons
from qgap_jax.cli import agent_config, mdp_config, type_validation
from qgap_jax.cli.toml_tables import Table, check_misplaced_keys, list_tables, normalise_keys
from qgap_jax.cli.type_validation import TypeHints
from qgap_jax.mdp.model import MDP
from qgap_jax.runner.description import Description
from qgap_jax.runner.job import Job
from qgap_jax.runner.resume.stored_defaults import choose_rewards, choose_tie_rule
from qgap_jax.utils import validation

_RUN_KEY_TYPES: TypeHints = {
    "episodes": int,
    "seeds": int | list[int],
    "regret": str,
    "record": str | list[str],
    "ties": str,
}
_TUNE_KEY_TYPES: TypeHints = {
    "seeds": int | list[int],
    "episodes": int,
    "instances": int,
    "statistic": str,
    "variable": str,
    "higher_is_better": bool,
    "epsilon": float,
}
_REPORT_KEY_TYPES: TypeHints = {
    **type_validation.get_hyperparameter_types(ReportOptions, {}),
    "scaling": str | list[str],
    "epsilon": float | list[float],
}
_TOP_LEVEL_KEYS = (*_RUN_KEY_TYPES, "mdp", "agents", "tune", "report")
_DEFAULT_SEED_COUNT = 10
_MAX_SEEDS_IN_MESSAGE = 5


class Experiment:
    """A parsed and validated experiment file.

    An invalid key or value raises `ValueError` with the file's path and the table's name, either
    in the constructor or in the method that uses the value.

    Args:
        path: the experiment file. Paths in it are relative to its directory.
        stored_runs: the runs in its output directory. Jobs keep their tie rule and reward model.

    Attributes:
        config: the whole file, with normalised top-level keys.
        mdp_tables: one table for each MDP, with sweeps expanded.
        tune_options: the `[tune]` table. It always has the keys `statistic` and `variable`.
        report_options: the `[report]` table.
    """

    def __init__(self, path: Path, stored_runs: Sequence[Description] = ()) -> None:
        self.path = path
        self._stored_runs = stored_runs
        with self._locate_errors():
            self.config = _read_config(path)
        self.mdp_tables = self._parse_mdp_tables()
        self.tune_options = self._parse_tune_options()
        self.report_options = self._parse_report_options()

    def build_mdp(self, table: Table) -> MDP:
        """Build the MDP of `table`, an item of `mdp_tables`."""
        with self._locate_errors("[mdp]"):
            return mdp_config.build_mdp(table, self.path.parent)

    def get_episodes(self, table: Table) -> int | None:
        """Return the `episodes` of an MDP's `table`, or else of the file, or else None."""
        episodes = table.get("episodes", self.config.get("episodes"))
        with self._locate_errors("[mdp]"):
            return type_validation.validate_value("episodes", episodes, int)

    def build_agents(self, **overrides: Any) -> list[Agent]:
        """Build all agents of the file, with sweeps expanded.

        Args:
            **overrides: hyperparameters that replace those of every `[[agents]]` table.

        Returns:
            The agents, in the order of the file.
        """
        with self._locate_errors():
            # Keys are not normalised, because a user's hyperparameter may have capital letters.
            tables = list_tables(self.config, "agents", header="[[agents]]", shorthand_key="name")
        agents = []
        for number, table in enumerate(tables, 1):
            with self._locate_errors(f"agent {number}"):
                agents += agent_config.build_agents(
                    table | overrides, self.path.parent, _TOP_LEVEL_KEYS
                )
        return agents

    def build_job(self, table: Table, agents: list[Agent]) -> Job:
        """Build the job that runs `agents` on the MDP of `table`, an item of `mdp_tables`."""
        return self._make_job(agents, self.build_mdp(table), self.get_episodes(table))

    def build_jobs(self) -> dict[str, Job]:
        """Build one job for each MDP.

        Returns:
            The jobs by `mdp_config.format_mdp_name`, in the order of `mdp_tables`.

        Raises:
            ValueError: two MDPs have the same name.
        """
        agents = self.build_agents()
        mdps = [self.build_mdp(table) for table in self.mdp_tables]
        mdps = choose_rewards(mdps, self._stored_runs)
        jobs = {}
        for table, mdp in zip(self.mdp_tables, mdps, strict=True):
            job = self._make_job(agents, mdp, self.get_episodes(table))
            name = mdp_config.format_mdp_name(mdp, table, self.mdp_tables)
            if name in jobs:
                raise ValueError(f"{self.path}: the MDP {name} is listed twice. Remove one")
            jobs[name] = job
        return jobs

    def build_tuning_jobs(self, jobs: dict[str, Job]) -> dict[str, Job]:
        """Build the jobs whose results select the agents to evaluate.

        Args:
            jobs: the result of `build_jobs`.

        Returns:
            One tuning job for each name in `jobs`. Empty if the file has no `[tune]` table.

        Raises:
            ValueError: tuning would use the same lanes as evaluation, or `[tune]` sets
                `instances` for an MDP that is not randomly generated.
        """
        if "tune" not in self.config:
            return {}
        tuning_jobs = {}
        for (name, job), table in zip(jobs.items(), self.mdp_tables, strict=True):
            with self._locate_errors("[tune]"):
                tuning_jobs[name] = self._build_tuning_job(name, job, table)
        return tuning_jobs

    def _build_tuning_job(self, name: str, job: Job, table: Table) -> Job:
        has_separate_instances = "instances" in self.tune_options
        mdp = self._build_tuning_mdp(name, table) if has_separate_instances else job.mdp
        default_seed_count = tuning.get_default_seed_count(mdp)
        seeds = tuning.get_tuning_seeds(self.tune_options.get("seeds", default_seed_count))
        if not has_separate_instances:
            _check_disjoint_seeds(seeds, job.seeds.tolist())
        variable = self.tune_options["variable"]
        record = "regret" if variable == "regret" else self.config.get("record", "regret")
        tuning_job = Job(
            job.input_agents,
            mdp,
            episodes=self.tune_options.get("episodes", job.episodes),
            seeds=seeds,
            regret=job.regret,
            record=tuning.add_record_option(record, variable),
            ties=job.ties,
        )
        if variable != "regret":
            tuning.check_tuning_variable(tuning_job, variable)
        return tuning_job

    def _build_tuning_mdp(self, name: str, table: Table) -> MDP:
        """Sample the instances that `[tune]` requests, with another MDP seed than `table`."""
        instances = self.tune_options["instances"]
        if not mdp_config.has_random_instances(table):
            raise ValueError(
                f"instances={instances} requires a randomly generated MDP, but {name} is not "
                "one. Remove instances to tune on separate seeds"
            )
        seed = table.get("seed", 0) + tuning.FIRST_TUNING_SEED
        return self.build_mdp(table | {"instances": instances, "seed": seed})

    def _make_job(self, agents: list[Agent], mdp: MDP, episodes: int | None) -> Job:
        options = {key: self.config[key] for key in ("regret", "record") if key in self.config}
        with self._locate_errors():
            if episodes is None:
                raise ValueError("the required key episodes is missing")
            return Job(
                agents,
                mdp,
                episodes=episodes,
                seeds=self.config.get("seeds", _DEFAULT_SEED_COUNT),
                ties=choose_tie_rule(self.config.get("ties"), self._stored_runs),
                **options,
            )

    def _parse_mdp_tables(self) -> list[Table]:
        with self._locate_errors():
            tables = list_tables(self.config, "mdp", header="[mdp]", shorthand_key="kind")
            tables = [normalise_keys(table) for table in tables]
            keys = {key for table in tables for key in table}
            check_misplaced_keys(keys - {"episodes"}, _TOP_LEVEL_KEYS)  # an MDP may set episodes
        expanded_tables = []
        with self._locate_errors("[mdp]"):
            for table in tables:
                expanded_tables += mdp_config.expand_mdp_table(table)
        return expanded_tables

    def _parse_tune_options(self) -> Table:
        with self._locate_errors("[tune]"):
            options = self._parse_optional_table("tune", _TUNE_KEY_TYPES)
            options.setdefault("variable", "regret")
            options["statistic"] = tuning.validate_objective(
                options.get("statistic"),
                options["variable"],
                options.get("higher_is_better"),
                options.get("epsilon"),
            )
            return options

    def _parse_report_options(self) -> ReportOptions:
        with self._locate_errors("[report]"):
            options = self._parse_optional_table("report", _REPORT_KEY_TYPES)
            if isinstance(options.get("scaling"), str):
                options["scaling"] = [options["scaling"]]
            if "epsilon" in options:
                options["epsilon"] = validate_epsilons(options["epsilon"])
            return ReportOptions(**options)

    def _parse_optional_table(self, name: str, key_types: TypeHints) -> Table:
        """Return the validated table `[name]`, which is empty if the file has none."""
        table = self.config.get(name, {})
        if not isinstance(table, dict):
            raise ValueError(f"{name} must be a table, not {table!r}. Use the header [{name}]")
        table = normalise_keys(table)
        for key in table:
            validation.validate_choice("key", key, key_types)
        return {
            key: type_validation.validate_value(key, value, key_types[key])
            for key, value in table.items()
        }

    @contextlib.contextmanager
    def _locate_errors(self, section: str = "") -> Iterator[None]:
        """Prefix the message of a validation error with the file's path and `section`."""
        try:
            yield
        except (ValueError, TypeError) as error:
            location = f"{self.path}, {section}" if section else self.path
            raise ValueError(f"{location}: {error}") from error


def _read_config(path: Path) -> Table:
    """Parse an experiment file, and validate its top-level keys."""
    config = normalise_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    for key in config:
        validation.validate_choice("key", key, _TOP_LEVEL_KEYS)
    for key, hint in _RUN_KEY_TYPES.items():
        if key in config:
            config[key] = type_validation.validate_value(key, config[key], hint)
    return config


def _check_disjoint_seeds(tuning_seeds: Iterable[int], evaluation_seeds: Iterable[int]) -> None:
    # A range may be too long for a set, and already tests membership in constant time.
    seed_set = tuning_seeds if isinstance(tuning_seeds, range) else set(tuning_seeds)
    shared_seeds = sorted(seed for seed in evaluation_seeds if seed in seed_set)
    if shared_seeds:
        raise ValueError(
            f"the seeds {shared_seeds[:_MAX_SEEDS_IN_MESSAGE]} would be used for both tuning and "
            "evaluation. Choose seeds that are disjoint from the experiment's"
        )
