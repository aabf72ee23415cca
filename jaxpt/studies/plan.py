"""What a sweep's command asks for, checked in full, and joined to what its folder already holds."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.data.corpus import fingerprints
from jaxpt.presets import config_file, load_config
from jaxpt.studies import space
from jaxpt.studies.folder import Record, SweepFolder, Trial
from jaxpt.studies.outcomes import has_something_to_lose, outcome_file
from jaxpt.studies.selection import choose_goal, require_validation_data
from jaxpt.studies.space import Point, Range
from jaxpt.studies.sweep import Request
from jaxpt.training.train import FREE_TO_CHANGE, Evaluators, check
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.user_code import import_file

MAX_TRIALS = 10_000


class Plan:
    """Making one finds every mistake that can be found without training, and writes nothing."""

    def __init__(self, request: Request) -> None:
        self._request = request
        config = load_config(request.config)
        declared, declared_trials = _declared(request.config)
        self._fixed, self.axes = space.read_arguments(config, declared, request.settings)
        is_open = any(isinstance(axis, Range) for axis in self.axes.values())
        self.trials = request.trials or (declared_trials if is_open else None)  # None: a grid
        self._check_size(is_open)

        first = next(space.grid(self.axes))
        self._config = space.configured(config, self._fixed)
        example = space.configured(self._config, first)
        self.goal = choose_goal(example, request.metric, request.mode)
        self._values = space.values_of(example)
        self._data = self._check_trials()

    def config(self, trial: Trial) -> ConfigDict:
        return space.configured(self._config, self.point(trial))

    def point(self, trial: Trial) -> Point:
        return {key: trial.settings[key] for key in self.axes}

    def own_trials(self, record: Record) -> dict[str, Trial]:
        """Those of the folder's trials that this command asks for."""
        allowed = {key: [self._values.get(key)] for key in record.keys} | self.axes
        return {
            name: trial
            for name, trial in record.named().items()
            if all(trial.settings[key] in values for key, values in allowed.items())
        }

    def blank_record(self) -> Record:
        return Record(self.goal, shared=dict(self._values), data=dict(self._data))

    def join(self, record: Record, folder: SweepFolder) -> None:
        """Widens the record to hold this command's keys. Refuses a different experiment."""
        lengths = [space.OTHER_LENGTH[key] for key in self.axes if key in space.OTHER_LENGTH]
        varied = [*self.axes, *lengths]
        if differences := self._differences(record, varied):
            if any(has_something_to_lose(folder.trial(name)) for name in record.named()):
                raise UserError(
                    f"{folder.path} holds a different sweep:\n  " + "\n  ".join(differences) + "\n"
                    "Give the same settings and data, or sweep over both values (key=a,b), or "
                    "choose another --workdir."
                )
            for name in record.named():
                outcome_file(folder.trial(name)).unlink(missing_ok=True)
            vars(record).update(vars(self.blank_record()))
        for key in varied:
            if key not in record.keys:
                record.keys.append(key)
                value = record.shared.pop(key, None)
                for trial in record.trials:
                    trial.settings[key] = value
        record.goal = self.goal
        record.data |= self._data
        if (command := self._request.command()) not in record.commands:
            record.commands.append(command)

    def add(self, record: Record, points: Iterable[Point]) -> None:
        """Adds the trials that the record lacks."""
        known = {space.identity(trial.settings) for trial in record.trials}
        for point in points:
            settings = {key: point.get(key, self._values.get(key)) for key in record.keys}
            if space.identity(settings) not in known:
                overrides = space.as_overrides(self._fixed | point)
                record.trials.append(Trial(settings, [self._request.config, *overrides]))

    def _differences(self, record: Record, varied: list[str]) -> list[str]:
        differences = []
        for key in sorted(record.shared.keys() & self._values.keys() - set(varied)):
            was, now = record.shared[key], self._values[key]
            if key == "method":  # a method's file may move
                was, now = was.rpartition("/")[2], now.rpartition("/")[2]
            if was != now and (key in space.OTHER_LENGTH or not key.startswith(FREE_TO_CHANGE)):
                differences.append(f"{key}: {json.dumps(was)} there, {json.dumps(now)} now")
        changed = (s for s, digests in self._data.items() if record.data.get(s, digests) != digests)
        return differences + [f"the data in {source} has changed" for source in changed]

    def _check_size(self, is_open: bool) -> None:
        if self.trials is None:
            if is_open or self._request.search:
                raise UserError("Say how many settings the search should try: --trials N.")
            size = space.grid_size(self.axes)
            factors = [f"{len(space.extremes(axis)):,} of {key}" for key, axis in self.axes.items()]
            what = f"The grid has {size:,} trials ({' x '.join(factors)})"
            remedy = "Give fewer values, or search among them with --trials N."
        elif not space.without_seed(self.axes):
            raise UserError("--trials needs a key to search, such as key=log:1e-5:1e-3.")
        else:
            size = self.trials * len(space.extremes(self.axes.get("seed", [0])))
            what, remedy = f"The search has {size:,} trials", "Ask for fewer --trials."
        if size > MAX_TRIALS:
            raise UserError(f"{what}, and a sweep takes at most {MAX_TRIALS:,}. {remedy}")

    def _samples(self) -> Iterator[Point]:
        """Every trial of a grid. Of a search, every corner or, if too many, every value."""
        if space.grid_size(self.axes) <= MAX_TRIALS:
            yield from space.grid(self.axes)
        else:
            first = next(space.grid(self.axes))
            for key, axis in self.axes.items():
                yield from (first | {key: value} for value in space.extremes(axis))

    def _check_trials(self) -> dict[str, list[str]]:
        """Returns the digests of the data, by source."""
        data: dict[str, list[str]] = {}
        models: set[str] = set()
        samples = list(self._samples())
        with progress("Checking the trials", len(samples)) as bar:
            for point in samples:
                try:
                    config = space.configured(self._config, point)
                    kind, _ = check(config)
                    Evaluators(config.eval.tasks)
                    require_validation_data(config, self.goal)
                    for source in kind.sources(config).values():
                        if (name := json.dumps(source, default=str)) not in data:
                            data[name] = list(fingerprints(source).values())
                    inits = config.init if isinstance(config.init, list | tuple) else [config.init]
                    for model in {str(init) for init in inits if init} - models:
                        loading.require_model(model)
                        models.add(model)
                except UserError as error:
                    raise UserError(_in_context(str(error), point)) from None
                bar.advance()
        return data


def _in_context(message: str, point: Point) -> str:
    if message.startswith("mesh."):
        message += " With --workers 1, each trial has all of this machine's devices."
    return f"{message} (In the trial {' '.join(space.as_overrides(point))}.)" if point else message


def _declared(config: str) -> tuple[Mapping[str, Any], int | None]:
    """The `SWEEP` and `SWEEP_TRIALS` of a config's file."""
    file, _ = config_file(config)
    module = import_file(file)
    keys, trials = getattr(module, "SWEEP", {}), getattr(module, "SWEEP_TRIALS", None)
    if not isinstance(keys, Mapping):
        raise UserError(f"SWEEP in {file} must be a dictionary, such as {{'seed': [0, 1, 2]}}.")
    if trials is not None and (type(trials) is not int or trials < 1):
        raise UserError(f"SWEEP_TRIALS in {file} must be a whole number above 0, not {trials!r}.")
    return keys, trials
