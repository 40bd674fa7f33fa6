"""The base class of the ratio estimators, which validates and stores their common options."""

from typing import TYPE_CHECKING, ClassVar, NoReturn, Protocol, TypedDict

from hepunfold.errors import HepunfoldError, InputError, check_choice, check_count, check_seed
from hepunfold.ratios.calibration import CALIBRATION_METHODS
from hepunfold.typing import Array, Record

MIN_STEPS, MAX_STEPS = 10, 10**7


class SklearnClassifier(Protocol):
    """A scikit-learn classifier or pipeline that has `predict_proba` or `decision_function`."""

    def fit(self, events: Array, labels: Array, /) -> object:
        """Train on ``events[event, feature]`` with integer class labels."""

    def get_params(self) -> dict[str, object]:
        """Return the constructor arguments, from which the classifier is cloned."""


class TrainingOptions(TypedDict, total=False):
    """The keyword-only arguments of `Learner`."""

    calibration: str | None
    steps: int | None
    seed: int


class NotFittedError(HepunfoldError, AttributeError):
    """A model was used before `fit` was called."""


class Learner:
    """The base class of the ratio estimators.

    Parameters
    ----------
    classifier
        A scikit-learn classifier to use instead of the networks. Clones of it are fitted.
    calibration
        ``"auto"`` applies a smooth calibration only if it lowers the loss on validation events.
        ``"smooth"``, ``"histogram"`` and ``"isotonic"`` always calibrate, and None never does.
    steps
        The number of training steps. The default grows with the number of events.
    seed
        The random seed. The same events and seed give the same model.
    """

    # The attributes that `fit` assigns. Reading one earlier raises a `NotFittedError`.
    _FITTED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        classifier: SklearnClassifier | None = None,
        *,
        calibration: str | None = "auto",
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        check_choice("calibration", calibration, [*CALIBRATION_METHODS, None])
        if classifier is not None and not _is_classifier_instance(classifier):
            raise InputError(
                "classifier must be a scikit-learn classifier with predict_proba or "
                f"decision_function, such as HistGradientBoostingClassifier(), not {classifier!r}."
            )
        if steps is not None:
            check_count("steps", steps, MIN_STEPS, MAX_STEPS)
        self.classifier = classifier
        self.calibration = calibration
        self.steps = steps
        self.seed = check_seed(seed)

    if not TYPE_CHECKING:  # a type checker would accept every attribute name

        def __getattr__(self, name: str) -> NoReturn:
            class_name = type(self).__name__
            if name in self._FITTED_ATTRIBUTES:
                raise NotFittedError(f"This {class_name} has not been fitted. Call fit first.")
            raise AttributeError(f"{class_name} has no attribute {name!r}.")

    def _get_options(self) -> Record:
        return {"calibration": self.calibration, "steps": self.steps, "seed": self.seed}

    def _options_to_record(self) -> Record:
        """Return the options to save, or raise an `InputError` if the model cannot be saved."""
        if self.classifier is not None:
            raise InputError(
                f"A model with classifier={type(self.classifier).__name__} cannot be saved: that "
                "requires pickle, and hepunfold's files contain no code. Use the default networks, "
                "save the model's results, or pickle the model yourself."
            )
        return self._get_options()

    @staticmethod
    def _options_from_record(record: Record) -> TrainingOptions:
        return TrainingOptions(
            calibration=record["calibration"], steps=record["steps"], seed=record["seed"]
        )


def _is_classifier_instance(classifier: object) -> bool:
    has_scores = hasattr(classifier, "predict_proba") or hasattr(classifier, "decision_function")
    return has_scores and not isinstance(classifier, type)
