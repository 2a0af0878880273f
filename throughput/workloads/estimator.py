"""The `sklearn` workload: any estimator with scikit-learn's interface."""

import inspect
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sklearn.base import clone, is_classifier, is_regressor
from sklearn.metrics import accuracy_score, r2_score

from throughput.data.arrays import Form, reshape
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
from throughput.workloads.user_code import find

# Estimators' tags are unreliable for Pipelines and other libraries, so a small fit is tried, and
# its complaint picks the conversion.
_REMEDIES: dict[Form, str] = {
    "encoded": r"could not convert|dtypes|Cannot cast|non-numeric|could not be promoted",
    "dense": r"(?i)sparse|dense",
    "filled": r"NaN|infs or",
}
_MAX_CHECKED_VARIANTS = 20


class Estimator(EstimatorWorkload):
    def __init__(self, spec: SklearnSpec, folder: Path, pickled: bytes | None) -> None:
        with located("estimator"):
            self._source = pickle.loads(pickled) if pickled else find(spec.estimator, folder)
        self._name, self._params = spec.estimator, spec.params
        self._gpu_problems = GpuProblems()
        if pickled:
            self.fingerprint = fingerprint_of_object(self._source)

    def gpu_problems(self) -> GpuProblems:
        return self._gpu_problems

    def names_a_gpu(self, params: dict[str, Any]) -> bool:
        return "gpu" in layout_params.devices_in(self.build(params).get_params())

    def needs_classes(self, params: dict[str, Any]) -> bool | None:
        model = self.build(params)
        if is_classifier(model):
            return True
        return False if is_regressor(model) else None

    def estimator(self, first_candidate: dict[str, Any], classes: int) -> Any:
        model = self.build(self._params | first_candidate)
        # Unseeded, the same sweep would rank its candidates differently each time.
        settings = model.get_params().items()
        unseeded = [
            key for key, value in settings if own_name(key) == "random_state" and value is None
        ]
        return model.set_params(**dict.fromkeys(unseeded, 0))

    def check_params(self, jobs: Sequence[Job]) -> None:
        """Refuse parameters that don't exist, or that contradict a job's threads or device."""
        models = {repr(job.params): self.build(job.params) for job in one_for_each_variant(jobs)}
        settings = {key: model.get_params() for key, model in models.items()}
        for job in jobs:
            # On an estimator that is already built, these values are defaults or mean "any".
            chosen = {
                key: value
                for key, value in settings[repr(job.params)].items()
                if own_name(key) in (*THREAD_PARAMS, *DEVICE_PARAMS)
                and value not in (None, -1, 0, 1, "cpu")
            }
            layout_params.refuse_contradictions(chosen | job.params, job)
        if not any(own_name(key) == "device" for own in settings.values() for key in own):
            self._gpu_problems = GpuProblems(f"{self._name} has no device parameter")
        elif any(map(_has_chosen_cpu, models.values())):
            problem = f'{self._name} has device="cpu", and a GPU gives another model'
            self._gpu_problems = GpuProblems(problem)
        elif not all(map(layout_params.can_use_streams, models.values())):
            self._gpu_problems = GpuProblems(streams=layout_params.NO_STREAMS)

    def check(self, jobs: Sequence[Job], sample: Dataset | None) -> list[Form]:
        assert sample
        self.check_params(jobs)
        forms: list[Form] = []
        if is_regressor(self.build(jobs[0].params)) and sample.class_values:
            forms.append("quantities")
            sample = reshape(sample, "quantities", available_bytes=2**31)
        for job in one_for_each_variant(jobs)[:_MAX_CHECKED_VARIANTS]:
            while form := self._needed_form(replace(job, threads=1, device="cpu"), sample, forms):
                forms.append(form)
                sample = reshape(sample, form, available_bytes=2**31)
        return forms

    def prepare(self, job: Job, data: Dataset | None) -> Fit:
        assert data
        train, test = data.split()
        template = self.build(job.params)
        settings = template.get_params()
        devices = [key for key in settings if own_name(key) == "device"]
        template.set_params(**layout_params.thread_settings(template, job.threads))
        template.set_params(**dict.fromkeys(devices, job.device))
        seeds = {
            key: value or 0
            for key, value in settings.items()
            if own_name(key) == "random_state" and isinstance(value, int | None)
        }
        metric = accuracy_score if is_classifier(template) else r2_score
        scored = test.y is not None and (is_classifier(template) or is_regressor(template))

        def fit(index: int) -> Outcome:
            outcome = Outcome()
            with outcome.phase("train"):
                model = clone(template).set_params(**{k: seed + index for k, seed in seeds.items()})
                model.fit(train.X, train.y)
            if job.device == "cuda":
                _require_gpu(model)
            if hasattr(model, "predict"):
                with outcome.phase("predict"):
                    predicted = model.predict(test.X)
                if scored:
                    with outcome.phase("score"):
                        outcome.keep_score(metric(test.y, predicted))
            return outcome

        return fit

    def build(self, params: dict[str, Any]) -> Any:
        """Make the estimator from a class, a function that returns one, or an instance."""
        source, rest = self._source, dict(params)
        try:
            if inspect.isclass(source):
                names = inspect.signature(source).parameters
                source = source(**{key: rest.pop(key) for key in params if key in names})
            elif not hasattr(source, "fit"):
                source = source()
            model = clone(source)
        except TypeError as error:
            raise InputError(
                f"estimator: {self._name} does not give an estimator ({describe(error)}); for one "
                'that is made of others, name a function that returns it, as in "job.py:make"'
            ) from None
        # xgboost and LightGBM take any keyword, for the parameters of their native libraries.
        constructor = inspect.getfullargspec(type(model).__init__)
        # CatBoost lists only the parameters that have been set.
        known = dict.fromkeys([*model.get_params(), *constructor.args[1:], *constructor.kwonlyargs])
        for key in rest:
            if key not in known and "__" not in key and not constructor.varkw:
                hint = suggest(key, known)
                raise ParameterError(key, f"{self._name} has no such parameter; {hint}")
        try:
            return model.set_params(**rest)
        except ValueError as error:
            raise InputError(f"params: {error}") from None

    def _needed_form(self, job: Job, sample: Dataset, tried: list[Form]) -> Form | None:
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
    """Whether some part has device="cpu", and that is not merely its default."""
    for part in parts_of(model).values():
        parameter = inspect.signature(type(part)).parameters.get("device")
        if part.get_params().get("device") == "cpu" and not (
            parameter and parameter.default == "cpu"
        ):
            return True
    return False


def _require_gpu(model: Any) -> None:
    """Check every fitted xgboost model inside an estimator."""
    for part in _estimators_in(model, set()):
        if hasattr(part, "get_booster") and part.__sklearn_is_fitted__():
            require_gpu(part.get_booster())


def _estimators_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Look through attributes, since a wrapper fits clones and leaves its parameters unfitted."""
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
