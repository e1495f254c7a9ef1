"""How a dictionary is trained. The defaults are the locked recipe of `local`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hipace_utils import lock
from hipace_utils.settings import Options, Seed, Settings, Whole

_LOCKED = lock.section("recipe")
_QUICK = {"width": 512, "tokens": 12_000, "passes": 5}
WIDEST = 2**20
WIDEST_ARCHETYPAL = 2**14
SAMPLE_ROWS = 16_384
"""The fewest rows from which training takes its starting point."""


class Recipe(Options):
    architecture: Literal["topk", "matryoshka", "archetypal"] = Field(
        _LOCKED["architecture"], description="topk, matryoshka or archetypal"
    )
    width: Whole = Field(_LOCKED["width"], ge=16, le=WIDEST, description="number of latents")
    budget: Whole = Field(_LOCKED["budget"], ge=1, description="active latents a token")
    tokens: Whole = Field(_LOCKED["tokens"], ge=1000, le=10**12, description="training tokens")
    passes: Whole = Field(
        _LOCKED["passes"], ge=1, le=10**6, description="times that each token is seen"
    )
    seed: Seed = Field(0, description="seed for the starting point and the order of tokens")

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.budget > self.width:
            raise ValueError(f"the budget, {self.budget}, cannot exceed the width, {self.width}")
        if self.tokens < self.width:
            raise ValueError(
                f"{self.width} latents need at least as many tokens, not {self.tokens}"
            )
        if self.architecture == "archetypal" and self.width > WIDEST_ARCHETYPAL:
            raise ValueError(
                f"an Archetypal SAE learns width squared weights, so its width is at most "
                f"{WIDEST_ARCHETYPAL}"
            )
        return self

    def bytes_needed(self, d_in: int) -> int:
        """Memory for the weights, gradients and Adam's moments, the starting sample and a batch."""
        weights = self.width * (2 * d_in + self._mixing_columns)
        rows = max(min(self.tokens, SAMPLE_ROWS), self.width) + d_in
        return 4 * (5 * weights + 3 * rows * d_in + _LOCKED["batch"] * self.width // 8)

    def products_needed(self, d_in: int) -> float:
        """Multiplications for the whole run."""
        a_token = self.width * d_in * (1 + 3 * self._mixing_columns / _LOCKED["batch"])
        return float(self.passes * self.tokens * a_token)

    @property
    def _mixing_columns(self) -> int:
        return self.width if self.architecture == "archetypal" else 0


def local_recipe(settings: Settings) -> Recipe:
    return Recipe.model_validate(
        {"seed": settings.dictionary_seed, **(_QUICK if settings.quick else {})}
    )
