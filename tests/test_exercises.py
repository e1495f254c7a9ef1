import re

import numpy as np
import pytest
from cells import cells, code, run
from scipy.stats import binom

from hipace_utils.errors import HipaceError

check = run(code("theory")[:2], {})["check"]
EXERCISES = check.__globals__["EXERCISES"]
CELLS = cells("theory")
# Each exercise is three cells: the question, the answer to fill in, and the folded solution.
LESSON = {
    re.search(r'check\("(\w+)"', "".join(cell["source"]))[1]: CELLS[index - 1 : index + 2]
    for index, cell in enumerate(CELLS)
    if "exercise" in cell["metadata"].get("tags", [])
}


def feedback(cell):
    """Run a cell as a student would, and return the value of its last line."""
    *definition, last = cell.strip().splitlines()
    namespace = {"np": np, "check": check}
    exec("\n".join(definition), namespace)
    return eval(last, namespace)


def test_the_lesson_sets_every_exercise():
    assert list(LESSON) == list(EXERCISES)
    assert len(LESSON) >= 8


@pytest.mark.parametrize("name", LESSON)
def test_an_exercise_is_timed_starts_unanswered_and_has_a_solution_that_passes(name):
    question, answer, solution = ("".join(cell["source"]) for cell in LESSON[name])
    assert re.match(rf"\*\*Exercise {list(LESSON).index(name) + 1}: .*\(\d+ minutes\)", question)
    assert feedback(answer).status == "unanswered"
    assert LESSON[name][2]["metadata"]["tags"] == ["solution"]
    assert solution.startswith("<details><summary>Solution</summary>")
    (cell,) = re.findall(r"```python\n(.*?)```", solution, re.DOTALL)
    assert f'check("{name}"' in cell
    assert feedback(cell).status == "correct"


@pytest.mark.parametrize("name", EXERCISES)
def test_the_cases_tell_every_known_mistake_from_the_others(name):
    assert len(EXERCISES[name].mistakes) >= 3
    for hint, mistake in EXERCISES[name].mistakes.items():
        marked = check(name, mistake)
        assert (marked.status, marked.message) == ("wrong", hint)


@pytest.mark.parametrize(
    ("name", "answer", "hint"),
    [
        ("cost", lambda x, d, z, c: np.linalg.norm(x - z @ d) + c * sum(z != 0), "its square"),
        ("cost", lambda x, d, z, c: sum((x - z @ d) ** 2) + c * len(z), "silent atom is free"),
        ("top_k", lambda s, b: s * (s <= sorted(s)[b - 1]), "smallest"),
        ("sample", lambda active, alpha: [1, *(alpha * active)], "parent once"),
        ("parent_cost", lambda k, alpha, price: k * alpha + price, "α²"),
        ("parent_cost", lambda k, alpha, price: k * (alpha**2 + price), "paid k times"),
        ("boundary", lambda k, alpha: alpha**2 * (1 - 1 / k), "upside down"),
        ("share", lambda size, p, j: binom.sf(j - 1, size, p), "all samples"),
        ("share", lambda size, p, j: binom.sf(j, size, p) / binom.sf(2, size, p), "exceeds"),
        ("centroid_error", lambda k, n, alpha: k * (alpha - alpha * k / n) ** 2, "forgot"),
        ("mixed_cost", lambda k, m, alpha, c: (k - m) * alpha**2 + m * c, "is the parent"),
        ("refit", lambda k, m, alpha: k / m, "overshoots"),
        ("shift", lambda k, alpha: alpha * alpha, "new boundary"),
        ("meaning", lambda s: "firing" if "fires" in s else "feature" if "same" in s else
         "structural", "Both concern firing"),
        ("boundary", lambda k, alpha: 7.0, "you get 7"),
        ("boundary", lambda k, alpha: "text", "you get"),
        ("boundary", lambda k, alpha: [alpha**2 * k / (k - 1)] * 2, "you get"),
        ("boundary", lambda k, alpha: None, "`return` missing"),
        ("boundary", lambda k, alpha: 1 / 0, "ZeroDivisionError"),
        ("boundary", lambda k: k, "TypeError"),
        ("boundary", 0.5, "function itself"),
    ],
)  # fmt: skip
def test_a_students_slip_gets_its_hint(name, answer, hint):
    marked = check(name, answer)
    assert marked.status == "wrong"
    assert hint in marked.message


def test_an_answer_that_overwrites_its_input_spoils_no_later_check():
    def in_place(scores, budget):
        scores[np.argsort(scores)[:-budget]] = 0
        return scores

    assert check("top_k", in_place).status == "correct"
    assert "absolute" in check("top_k", lambda s, b: s * (abs(s) >= sorted(abs(s))[-b])).message


def test_a_students_text_stays_text():
    assert "<b>" not in check("boundary", lambda k, alpha: "<b>x</b>")._repr_markdown_()


def test_an_unknown_exercise_is_refused_with_a_suggestion():
    with pytest.raises(HipaceError, match="Did you mean 'boundary'"):
        check("boundry", abs)
