"""The `sklearn` workload: any estimator with scikit-learn's interface.

A workload gives each worker process a function to time. A `Job` has the parameters, threads and
device for it, and a variant is one set of parameters. A `Form` names a conversion of the data. A
sweep trains real models instead, and a candidate is one set of parameters in its search. `own_name`
is a parameter's name without its steps, as `n_jobs` in `forest__n_jobs`.
"""

import inspect
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sklearn.base import clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score

from throughput.data.arrays import Form, convert
from throughput.data.dataset import Dataset
from throughput.errors import InputError, ParameterError, describe, located, suggest
from throughput.records.experiment import SklearnSpec
from throughput.workloads import layout_params
from throughput.workloads.base import (
    EstimatorWorkload,
    Fit,
    GpuProblems,
    Job,
    Outcome,
    one_for_each_variant,
)
from throughput.workloads.gpu_threads import require_gpu
from throughput.workloads.hashing import fingerprint_of_object
from throughput.workloads.layout_params import DEVICE_PARAMS, THREAD_PARAMS, own_name, parts_of
from throughput.workloads.user_code import import_object

# Estimators' tags are unreliable for Pipelines and other libraries, so a small fit is tried, and
# its complaint picks the conversion.
_REMEDIES: dict[Form, str] = {
    "encoded": r"could not convert|dtypes|Cannot cast|non-numeric|could not be promoted",
    "dense": r"(?i)sparse|dense",
    "filled": r"NaN|infs or",
}
_MAX_CHECKED_VARIANTS = 20
# The memory that a conversion of the small sample may take.
_SAMPLE_BYTES = 2**31
# On an estimator that is already built, these values for threads or a device are defaults or mean
# "any".
_UNCHOSEN_VALUES = (None, -1, 0, 1, "cpu")


class Estimator(EstimatorWorkload):
    """The workload whose model is a scikit-learn estimator: named in `spec`, or given `pickled`."""

    def __init__(self, spec: SklearnSpec, folder: Path, pickled: bytes | None) -> None:
        with located("estimator"):
            self._source = (
                pickle.loads(pickled) if pickled else import_object(spec.estimator, folder)
            )
        self._name = spec.estimator
        self._params = spec.params
        self._gpu_problems = GpuProblems()
        if pickled:
            # It has no file to hash, and a resumed run must notice a different model.
            self.fingerprint = fingerprint_of_object(self._source)

    def gpu_problems(self) -> GpuProblems:
        """Return what keeps this estimator from a GPU, as `check_params` has found it."""
        return self._gpu_problems

    def names_a_gpu(self, params: dict[str, Any]) -> bool:
        """Whether the estimator, built with these parameters, asks for a GPU by itself."""
        return "gpu" in layout_params.devices_in(self.build(params).get_params())

    def needs_classes(self, params: dict[str, Any]) -> bool | None:
        """Return True for a classifier, False for a regressor, and None for any other estimator."""
        model = self.build(params)
        if is_classifier(model):
            return True
        if is_regressor(model):
            return False
        return None

    def estimator(self, first_candidate: dict[str, Any], classes: int) -> Any:
        """Build the estimator with a candidate's parameters, and set each unset seed to 0.

        Unseeded, the same sweep would rank its candidates differently each time. `classes` is
        unused, since the user has chosen between a classifier and a regressor.
        """
        model = self.build(self._params | first_candidate)
        seeds = {
            key: 0
            for key, value in model.get_params().items()
            if own_name(key) == "random_state" and value is None
        }
        return model.set_params(**seeds)

    def check_params(self, jobs: Sequence[Job]) -> None:
        """Refuse parameters that don't exist, or that contradict a job's threads or device.

        This also finds out what `gpu_problems` returns.
        """
        models = {repr(job.params): self.build(job.params) for job in one_for_each_variant(jobs)}
        settings = {variant: model.get_params() for variant, model in models.items()}
        for job in jobs:
            chosen = {
                key: value
                for key, value in settings[repr(job.params)].items()
                if own_name(key) in (*THREAD_PARAMS, *DEVICE_PARAMS)
                and value not in _UNCHOSEN_VALUES
            }
            layout_params.refuse_contradictions(chosen | job.params, job)

        names = {own_name(key) for model_settings in settings.values() for key in model_settings}
        if "device" not in names:
            self._gpu_problems = GpuProblems(f"{self._name} has no device parameter")
        elif any(map(_has_chosen_cpu, models.values())):
            problem = f'{self._name} has device="cpu", and a GPU gives another model'
            self._gpu_problems = GpuProblems(problem)
        # Streams are models that train at once on one GPU, each on a thread of one process.
        elif not all(map(layout_params.can_use_streams, models.values())):
            self._gpu_problems = GpuProblems(streams=layout_params.NO_STREAMS)

    def check(self, jobs: Sequence[Job], sample: Dataset | None) -> list[Form]:
        """Refuse bad parameters, and fit on a sample to find the conversions that data needs."""
        assert sample
        self.check_params(jobs)

        forms: list[Form] = []
        # The target's numbers were taken for classes, so a regressor is given them back.
        if is_regressor(self.build(jobs[0].params)) and sample.class_values:
            forms.append("quantities")
            sample = convert(sample, "quantities", _SAMPLE_BYTES)

        for job in one_for_each_variant(jobs)[:_MAX_CHECKED_VARIANTS]:
            small_job = replace(job, threads=1, device="cpu")
            while form := self._needed_form(small_job, sample, tried=forms):
                forms.append(form)
                sample = convert(sample, form, _SAMPLE_BYTES)
        return forms

    def prepare(self, job: Job, data: Dataset | None) -> Fit:
        """Return a function that fits a clone on the job's threads and device, and scores it.

        Each model's seeds are the estimator's own plus the model's index.
        """
        assert data
        train, test = data.split()

        template = self.build(job.params)
        settings = template.get_params()
        devices = {key: job.device for key in settings if own_name(key) == "device"}
        template.set_params(**layout_params.thread_settings(template, job.threads))
        template.set_params(**devices)
        first_seeds = {
            key: value or 0
            for key, value in settings.items()
            if own_name(key) == "random_state" and isinstance(value, int | None)
        }
        metric = accuracy_score if is_classifier(template) else r2_score
        is_scored = test.y is not None and (is_classifier(template) or is_regressor(template))

        def fit(index: int) -> Outcome:
            outcome = Outcome()
            with outcome.phase("train"):
                seeds = {key: seed + index for key, seed in first_seeds.items()}
                model = clone(template).set_params(**seeds)
                model.fit(train.X, train.y)
            if job.device == "cuda":
                _require_gpu(model)
            if hasattr(model, "predict"):
                with outcome.phase("predict"):
                    predicted = model.predict(test.X)
                if is_scored:
                    with outcome.phase("score"):
                        outcome.keep_score(metric(test.y, predicted))
            return outcome

        return fit

    def build(self, params: dict[str, Any]) -> Any:
        """Return a new, unfitted estimator with these parameters.

        What the user named may be a class, a function that returns an estimator, or an instance. A
        class's constructor gets the parameters that it names, and the rest go to `set_params`.
        """
        source = self._source
        remaining = dict(params)
        try:
            if inspect.isclass(source):
                accepted = inspect.signature(source).parameters
                arguments = {key: remaining.pop(key) for key in params if key in accepted}
                source = source(**arguments)
            elif not hasattr(source, "fit"):
                source = source()
            model = clone(source)
        except TypeError as error:
            raise InputError(
                f"estimator: {self._name} does not give an estimator ({describe(error)}); for one "
                'that is made of others, name a function that returns it, as in "job.py:make"'
            ) from None

        self._refuse_unknown_params(model, remaining)
        try:
            return model.set_params(**remaining)
        except ValueError as error:
            raise InputError(f"params: {error}") from None

    def _refuse_unknown_params(self, model: Any, keys: Iterable[str]) -> None:
        """Raise for a key that is no parameter of a model. Nested ones are left to `set_params`."""
        constructor = inspect.getfullargspec(type(model).__init__)
        # CatBoost's `get_params` lists only the parameters that have been set.
        valid = dict.fromkeys([*model.get_params(), *constructor.args[1:], *constructor.kwonlyargs])
        # xgboost and LightGBM take any keyword, for the parameters of their native libraries.
        if constructor.varkw:
            return
        for key in keys:
            if key not in valid and "__" not in key:
                hint = suggest(key, valid)
                raise ParameterError(key, f"{self._name} has no such parameter; {hint}")

    def _needed_form(self, job: Job, sample: Dataset, tried: list[Form]) -> Form | None:
        """Fit on a sample, and return the conversion of the data that its error calls for.

        Return None if the fit works, or if its error calls for no conversion that is yet to be
        `tried`. Bad parameters, and a quantity where classes are needed, are refused.
        """
        try:
            self.prepare(job, sample)(0)
        except Exception as error:
            if type(error).__name__ == "InvalidParameterError":
                raise InputError(f"params: {error}") from None
            if "Unknown label type" in str(error):
                raise InputError(
                    f"estimator: {self._name} needs classes, and the target is a quantity; "
                    "use a regressor, or set the task in [data]"
                ) from None
            # Any other failure may be due to the small sample, so it is left to the real trial.
            for form, complaint in _REMEDIES.items():
                if form not in tried and re.search(complaint, str(error)):
                    return form
        return None


def _has_chosen_cpu(model: Any) -> bool:
    """Whether some part of an estimator has device="cpu", and that is not merely its default.

    Such a choice is respected, since a GPU would give another model.
    """
    for part in parts_of(model).values():
        parameter = inspect.signature(type(part)).parameters.get("device")
        if part.get_params().get("device") != "cpu":
            continue
        if parameter is None or parameter.default != "cpu":
            return True
    return False


def _require_gpu(model: Any) -> None:
    """Raise if any fitted xgboost model inside an estimator has fallen back to the CPU."""
    for part in _estimators_in(model, set()):
        if hasattr(part, "get_booster") and part.__sklearn_is_fitted__():
            require_gpu(part.get_booster())


def _estimators_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield every estimator in a value, at any depth. `seen` has the ids of those values visited.

    This looks through attributes, since a wrapper fits clones and leaves its parameters unfitted.
    """
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    inner: Iterable[Any] = ()
    if isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    elif any(hasattr(type(value), method) for method in ("fit", "predict_proba")):
        yield value
        inner = getattr(value, "__dict__", {}).values()
    for part in inner:
        yield from _estimators_in(part, seen)
