"""The front page's few sentences. Each is chosen by its results, and dropped if they are absent."""

from collections.abc import Callable, Iterator, Mapping

from hipace_utils.report.display import listed
from hipace_utils.report.results import Result
from hipace_utils.report.tables import number


def _values(results: tuple[Result, ...], field: str = "value") -> str:
    return listed([number(getattr(result, field)) for result in results])


def _boundary(theorem: Result, onset: Result, trained: Result) -> tuple[str, str]:
    exact = theorem.verdict == onset.verdict == "reproduced"
    return (
        f"The boundary {'is' if exact else 'is not'} exact for one parent against its children.",
        f"Trained toy SAEs switch near it in {number(trained.value)} of 16 settings, where the "
        f"paper has {number(trained.paper)}.",
    )


def _gap(*cells: Result) -> tuple[str, str]:
    appears = all(cell.interval and cell.interval[1] < 0 for cell in cells)
    survivors = sum(bool(cell.survives) for cell in cells)
    if not appears:
        lead = "The paper's correlations do not all appear."
    elif survivors:
        lead = (
            f"The paper's correlations appear, and {survivors} of {len(cells)} beat their controls."
        )
    else:
        lead = "The paper's correlations appear, but also with dictionaries that learned nothing."
    return (
        lead,
        "They link a family's boundary to how well one atom fits it. On unseen families we get "
        f"{_values(cells)}; the paper has {_values(cells, 'paper')}.",
    )


def _steering(added: Result, subtracted: Result) -> tuple[str, str]:
    steers = all(r.verdict == "reproduced" and r.survives for r in (added, subtracted))
    return (
        f"A family's direction {'does' if steers else 'does not reliably'} steer the model.",
        "Adding and subtracting it move the parent word's lead, in logits, by "
        f"{_values((added, subtracted))}. That is a fact about the model: no SAE is involved.",
    )


def _family_atoms(auc: Result) -> tuple[str, str]:
    beaten = sum(control.survives for control in auc.controls)
    return (
        f"We find {'' if auc.survives else 'no '}evidence that most families have an atom.",
        f"A latent picked on half of a family finds the other half with AUC {number(auc.value)} "
        f"(chance is 0.5). That reliably beats {beaten} of {len(auc.controls)} dictionaries "
        "with no family atoms.",
    )


_HEADLINES: list[tuple[str, Callable[..., tuple[str, str]], list[str]]] = [
    ("rq1", _boundary, ["theory.boundary", "rq1.onset_cells", "rq1.topk_cells"]),
    ("rq2", _gap, ["rq2.l6_mean.holdout", "rq2.l11_pc1.holdout"]),
    ("audit", _family_atoms, ["beyond.audit.family_auc"]),
    ("rq4", _steering, ["rq4.injection", "rq4.sign_flip"]),
]


def sentences(results: Mapping[str, Result]) -> Iterator[str]:
    for page, write, ids in _HEADLINES:
        needed = [results[id] for id in ids if id in results]
        tested = [
            result for result in needed if result.is_finding or result.verdict != "not tested"
        ]
        if len(tested) == len(ids):
            lead, detail = write(*tested)
            yield f'<a href="{page}.html"><b>{lead}</b></a> {detail}'
