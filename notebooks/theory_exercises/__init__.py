"""The lesson's exercises: `check(name, answer)` marks an answer and names the likely mistake."""

from hipace_utils.errors import unknown
from theory_exercises.answers import EXERCISES
from theory_exercises.marking import Feedback

__all__ = ["EXERCISES", "Feedback", "check"]


def check(name: str, answer: object) -> Feedback:
    """Mark `answer`. One that still holds `...` is unanswered, and a wrong one never raises."""
    if name not in EXERCISES:
        raise unknown("exercise", name, EXERCISES)
    return EXERCISES[name].mark(answer)
