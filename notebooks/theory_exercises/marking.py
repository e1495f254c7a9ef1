"""Marking a function by what it returns, against the solution and against known mistakes."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hipace_utils.report import literal

Answer = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class Feedback:
    status: Literal["unanswered", "correct", "wrong"]
    message: str

    def __repr__(self) -> str:
        return self.message

    def _repr_markdown_(self) -> str:
        if self.status == "unanswered":
            return f"*{self.message}*"
        return f"**{'✓ Correct.' if self.status == 'correct' else 'Not yet.'}** {self.message}"


def _same(given: Any, expected: Any) -> bool:
    try:
        if isinstance(expected, str):
            return bool(given.strip().lower() == expected)
        numbers = np.asarray(given, dtype=float)
    except (AttributeError, TypeError, ValueError):
        return False
    return numbers.shape == np.shape(expected) and np.allclose(numbers, expected, rtol=1e-6)


def _plain(value: Any) -> str:
    if isinstance(value, np.ndarray | np.number | float):
        value = np.asarray(value)
        value = (value.round(4) if value.dtype.kind == "f" else value).tolist()
    return literal(repr(value))


@dataclass(frozen=True)
class Exercise:
    """`mistakes` maps a hint to the function that someone who needs that hint would write."""

    solution: Answer
    cases: Sequence[tuple[Any, ...]]
    mistakes: Mapping[str, Answer]
    moral: str

    def mark(self, answer: object) -> Feedback:
        if not callable(answer):
            return Feedback("wrong", "Pass the function itself to `check`, without calling it.")
        results = []
        for case in self.cases:
            try:
                results.append(answer(*deepcopy(case)))
            except Exception as error:  # whatever a student's code raises is feedback
                raised = literal(f"{type(error).__name__}: {error}")
                return Feedback("wrong", f"{self._given(case)} your function raised {raised}.")
        if all(result is ... for result in results):
            return Feedback("unanswered", "Your turn: in JupyterLab, replace the dots and run.")
        if all(result is None for result in results):
            return Feedback("wrong", "Your function returns nothing. Is a `return` missing?")
        misses = self._misses(results, self.solution)
        if not misses:
            return Feedback("correct", self.moral)
        for hint, mistake in self.mistakes.items():
            if not self._misses(results, mistake):
                return Feedback("wrong", hint)
        case, result = misses[0]
        expected = _plain(self.solution(*case))
        return Feedback("wrong", f"{self._given(case)} you get {_plain(result)}, not {expected}.")

    def _misses(self, results: Sequence[Any], reference: Answer) -> list[tuple[Any, Any]]:
        pairs = zip(self.cases, results, strict=True)
        return [(case, result) for case, result in pairs if not _same(result, reference(*case))]

    @staticmethod
    def _given(case: tuple[Any, ...]) -> str:
        return f"Given ({', '.join(map(_plain, case))}),"
