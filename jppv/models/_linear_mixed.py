"""Linear models with blocks of random effects."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jppv._base.labels import by_rows, in_order, index_of
from jppv._base.names import distinct_names, require_keys
from jppv._protocol.domains import POSITIVE, REAL, SPREAD, as_numbers
from jppv.extend import Captions, Context, Dense, Evidence, Input, Model, Outcome, input_field
from jppv_kernels.arrays import matmul
from jppv_kernels.gaussian_block import bases, block_terms
from jppv_kernels.linear_mixed import linear_mixed
from ._blocks import block_sizes, require_room


def _matched(block: str, design: Any, new: Any) -> Any:
    """New rows laid out as their design is: by label for pandas, and as a column if the design is a single one."""
    if hasattr(design, "columns") and hasattr(new, "iloc"):
        if set(new.axes[-1]) != set(design.columns):
            raise ValueError(f"`new.{block}` must have the columns of its design: {', '.join(map(str, design))}.")
        return new[list(design.columns)]
    if design is not None and as_numbers(f"design.{block}", design).ndim == 1:
        new = as_numbers(f"new.{block}", new)
        return new[..., None] if new.shape[-1:] not in ((), (1,)) else new
    return new


class LinearMixed(Model):
    """y = the sum over `blocks` of design[block] @ effects[block], plus noise; the effects are N(0, prior_sd[block]^2).

    The layout may be unbalanced, crossed or nested; the spreads are known. Each block is one variable, and a spread of
    inf makes it a fixed effect. A design is shaped (observations, effects), or is a single column. `new[block]` holds
    the design's row for Y, or several rows for several predictions. A group with no data is a column of zeros.

    >>> import jppv
    >>> model = LinearMixed(
    ...     blocks=("level", "site"), y=[1.0, 2.0, 4.0], noise_sd=1, prior_sd={"level": 10, "site": 1},
    ...     design={"level": [1, 1, 1], "site": [[1, 0], [1, 0], [0, 1]]}, new={"level": 1, "site": [0, 1]},
    ... )
    >>> print(jppv.decompose(model).expansion().terms.round(4))
    [0.2125 0.5   ]
    """

    blocks: tuple[str, ...] = eqx.field(static=True, kw_only=True)
    design: Mapping[str, Input] = input_field(REAL, 2, by_name=True)
    prior_sd: Mapping[str, Input] = input_field(SPREAD, by_name=True)
    noise_sd: Input = input_field(POSITIVE)
    y: Input = input_field(REAL, 1)
    new: Mapping[str, Input] = input_field(REAL, 1, by_name=True)

    def __post_init__(self) -> None:
        self.blocks = distinct_names("blocks", self.blocks)
        if isinstance(self.design, Mapping) and isinstance(self.new, Mapping):
            rows = next((x.index for x in (self.y, *self.design.values()) if hasattr(x, "iloc")), None)
            self.design = {
                b: in_order(f"design.{b}", x, (0,) * hasattr(x, "iloc"), rows, "`y`") for b, x in self.design.items()
            }
            if any(hasattr(x, "iloc") and not x.index.equals(rows) for x in self.design.values()):
                raise ValueError("`y` and the designs disagree on their index. Put their rows in the same order.")
            self.new = {block: _matched(block, self.design.get(block), new) for block, new in self.new.items()}
            frames = [x for x in self.new.values() if hasattr(x, "columns")]
            rows = next((index for x in frames if (index := index_of(x, 0)) is not None), None)
            for block, x in self.new.items():
                if hasattr(x, "columns"):
                    self.new[block] = by_rows(in_order(f"new.{block}", x, (0,), rows, "the other blocks' rows"))
        super().__post_init__()

    @property
    def variables(self) -> tuple[str, ...]:
        """The blocks."""
        return self.blocks

    def _sizes(self) -> tuple[int, ...]:
        widths = [design.shape[-1] if design.ndim > 1 else 1 for design in map(self.design.__getitem__, self.blocks)]
        return block_sizes(self.blocks, widths)

    def conditions(self) -> None:
        for name in ("design", "prior_sd", "new"):
            require_keys(name, getattr(self, name), "block", self.blocks)
        for block, size in zip(self.blocks, self._sizes()):
            design, new = self.design[block].shape, self.new[block].shape
            if not design or design[-2:][:1] != self.y.shape[-1:]:
                raise ValueError(
                    f"`design.{block}` needs a row for each observation: it is {design}, `y` {self.y.shape}."
                )
            if (new[-1:] or (1,)) != (size,):
                raise ValueError(f"`new.{block}` must end in an axis of length {size}, as its design does; got {new}.")
        require_room(self._sizes())

    def explain_failure(self) -> str:
        return "The data do not determine some effects, whose `prior_sd` is inf or too vague. Narrow it."

    def point(self, context: Context) -> Outcome:
        sizes = self._sizes()
        design = jnp.hstack([self.design[block].reshape(len(self.y), size) for block, size in zip(self.blocks, sizes)])
        spreads = jnp.concatenate([jnp.full(size, self.prior_sd[block]) for block, size in zip(self.blocks, sizes)])
        posterior = linear_mixed(design, self.y, spreads, self.noise_sd)
        row = jnp.hstack([self.new[block] for block in self.blocks]) * posterior.scale
        loading, residual = matmul(row, posterior.factor), self.noise_sd**2
        whole = (matmul(row, posterior.mean), jnp.sum(loading**2) + residual, residual)
        terms = block_terms(bases(posterior.factor, sizes, definite=True), loading)
        evidence = Evidence(posterior.log_evidence, "a regression's responses", (self.y,))
        captions = Captions.plain(self.blocks)
        d = self.result(Dense(len(sizes)), captions, *whole, *terms, method="Gaussian algebra", evidence=evidence)
        # Vague priors on confounded blocks give huge spreads that cancel in the prediction, and take digits with them.
        rounding = float(jnp.finfo(row.dtype).eps) ** (2 / 3) * matmul(abs(row), abs(posterior.factor)).max()
        return d, posterior.proper & (rounding <= abs(loading).max())
