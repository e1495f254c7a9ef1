"""The absorption score: where a family's latent is silent or weak, do narrower ones do its work?

Activations are [template, word, d], centred on the background's mean in each template. Whatever
judges a word is fitted on the family's other words. The lock holds the constants, and the audit
chapter works through one word by hand.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hipace_utils import lock
from hipace_utils.cache import cached
from hipace_utils.families.family import Family
from hipace_utils.progress import progress
from hipace_utils.stats import unit

RULES = lock.section("absorption")["rules"]
NOT_REPRESENTED, NO_LATENT, LATENT = "not represented", "no latent", "latent"


def fraction(projection: np.ndarray, main: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The absorbed share of each prompt, from its projection on the family's direction.

    `main` is the main latents' contribution to that, and `others` [prompt, latent] those of the
    latents that may absorb.
    """
    largest = np.sort(others)[:, -RULES["absorbers"] :].sum(1)
    taken = np.minimum(largest, projection - main)
    counts = (taken > 0) & (projection > 0) & (largest >= RULES["absorbed_share"] * projection)
    return np.divide(taken, taken + main.clip(0), np.zeros(len(main)), where=counts)


class Words(NamedTuple):
    """Words, their raw activations, and their codes, whose row is `template * words + word`."""

    names: Sequence[str]
    activations: np.ndarray
    codes: sparse.csr_array


def _folds(words: Sequence[str], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each word's fold, and [fold, word]: the weights of a mean over the words outside a fold."""
    fold = np.random.default_rng(seed).permutation(len(words))[np.argsort(np.argsort(words))]
    fold %= RULES["folds"]
    outside = (fold != np.arange(fold.max() + 1)[:, None]).astype(np.float32)
    return fold, outside / outside.sum(1, keepdims=True)


def _strangers(background: Sequence[str], family: Family, templates: int) -> np.ndarray:
    """Which of the background's prompts hold no word of the family."""
    own = set(family.children)
    return np.tile([word not in own for word in background], templates)


@cached
def _detected(
    families: Sequence[Family],
    words: tuple[Sequence[str], np.ndarray],
    background: tuple[Sequence[str], np.ndarray],
    seed: int,
) -> np.ndarray:
    """[template, every family's children]: whether the family's probe finds the prompt."""
    row, centre = {word: n for n, word in enumerate(words[0])}, background[1].mean(1, keepdims=True)
    negatives = (background[1] - centre).reshape(-1, centre.shape[-1])
    covariance = (negatives.T @ negatives).astype(float) / len(negatives)
    ridge = covariance.diagonal().mean() * np.eye(len(covariance))
    precision = np.linalg.inv(covariance + ridge).astype(np.float32)
    found = []
    for family in progress(families, "Probing families"):
        x = words[1][:, [row[word] for word in family.children]] - centre
        fold, others = _folds(family.children, seed)
        probes = others @ x.mean(0) @ precision
        strangers = _strangers(background[0], family, len(x))
        bar = np.quantile((probes @ negatives.T)[:, strangers], RULES["detected_above"], axis=1)
        found.append(np.vecdot(x, probes[fold]) > bar[fold])
    return np.hstack(found)


def _main_latents(
    firing: np.ndarray, others: np.ndarray, cosines: np.ndarray, false_alarms: np.ndarray
) -> np.ndarray:
    """[fold, latent]: each fold's main latents, from the activations that count as `firing`.

    A latent that fires on half of the prompts is a main one. So is a piece of a split feature,
    which leads on a good share of them. Leaving a word out can tip a borderline latent, which would
    then pass for its absorber; so what is main in most folds is main in all.
    """
    share, leads = (firing > 0).mean(0), np.zeros(cosines.shape)
    aligned = cosines >= RULES["least_cosine"]
    candidate = aligned & ((others > 0).astype(float) @ (share > 0.5) >= 2)
    for fold, weights in enumerate(others):
        parts = firing * (cosines[fold] * candidate[fold])
        leads[fold] = weights @ (parts >= parts.max(-1, keepdims=True, initial=1e-30)).mean(0)
    piece = leads - RULES["false_alarm_weight"] * false_alarms >= RULES["split_gain"] - 1e-6
    main = candidate & (piece | (others @ share >= 0.5 - 1e-6))
    return main | candidate & (main.mean(0) >= 0.5)


class Judged(NamedTuple):
    """A family's prompts, as arrays [template, word] or [template, word, latent].

    `latents` numbers the last axis, and `main` lists the main ones, strongest first. `absorbing`
    is each latent's contribution where it may absorb, and 0 elsewhere.
    """

    family: Family
    status: str
    latents: np.ndarray
    main: np.ndarray
    fires: np.ndarray
    judged: np.ndarray
    carried: np.ndarray
    absorbed: np.ndarray
    fraction: np.ndarray
    absorbing: np.ndarray


def judge(
    families: Sequence[Family],
    words: Words,
    background: Words,
    atoms: np.ndarray,
    density: np.ndarray,
    seed: int,
) -> Iterator[Judged]:
    """Judge unit `atoms`, whose latents fire on a share `density` of corpus tokens."""
    row, centre = {w: n for n, w in enumerate(words.names)}, background[1].mean(1, keepdims=True)
    templates, negatives = len(centre), background.codes.tocsc()
    edges = np.cumsum([len(family.children) for family in families])[:-1]
    detections = np.hsplit(_detected(families, words[:2], background[:2], seed), edges)
    inherited: dict[str, list[tuple[Family, np.ndarray, np.ndarray]]] = {}
    pairs = sorted(zip(families, detections, strict=True), key=lambda p: -len(p[0].children))
    for family, detected in progress(pairs, "Scoring families"):  # ancestors come first
        members = np.array([row[word] for word in family.children])
        x = words.activations[:, members] - centre
        fold, others = _folds(family.children, seed)
        directions = unit(others @ x.mean(0))
        projection = np.vecdot(x, directions[fold])
        floor = RULES["negligible"] * max(np.median(projection), 0)

        codes = words.codes[(np.arange(templates)[:, None] * len(row) + members).ravel()]
        latents = np.unique(codes.indices[codes.data > floor])
        latents = latents[density[latents] <= RULES["dense_in_corpus"]]
        for ancestor, theirs, shares in inherited.get(family.parent, []):
            elsewhere = shares[~np.isin(ancestor.children, family.children)].mean(0)
            latents = np.setdiff1d(latents, theirs[elsewhere >= RULES["ancestor_recall"]])
        cosines = directions @ atoms[latents].T
        keep = (cosines >= RULES["least_cosine"]).any(0)
        strangers = _strangers(background.names, family, templates)
        false_alarms = strangers / strangers.sum() @ (negatives[:, latents[keep]] > floor)
        keep[keep] = rare = false_alarms <= RULES["dense_in_background"]
        latents, cosines = latents[keep], cosines[:, keep]

        values = codes[:, latents].toarray().reshape(templates, len(members), -1)
        fires, aligned = values > floor, cosines >= RULES["least_cosine"]
        main = _main_latents(values * fires, others, cosines, false_alarms[rare])
        contributions = values * cosines[fold]
        own, absorbing = contributions * main[fold], contributions * (aligned & ~main)[fold]
        fractions = fraction(
            projection.ravel(), own.sum(-1).ravel(), absorbing.reshape(projection.size, -1)
        ).reshape(projection.shape)
        carried = (fires & main[fold]).any(-1)
        ranked = np.argsort(-own.sum((0, 1)), kind="stable")
        ranked = ranked[((main.mean(0) >= 0.5) & own.any((0, 1)))[ranked]]
        for child in family.children:
            inherited.setdefault(child, []).append(
                (family, latents[ranked], fires[..., ranked].mean(0))
            )
        covered = fires[..., ranked].any(-1).mean() >= 0.5
        status = NOT_REPRESENTED if detected.mean() < 0.5 else LATENT if covered else NO_LATENT
        absorbed = (fractions > 0) & ~carried
        yield Judged(
            family,
            status,
            latents,
            ranked,
            fires,
            detected,
            carried,
            absorbed,
            fractions,
            absorbing,
        )
