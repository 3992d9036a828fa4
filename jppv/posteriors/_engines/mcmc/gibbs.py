"""Updates of discrete latent sites."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppv.posteriors._numpyro import Point, Program, Site, Target

_CANDIDATES = 8


def _blanket(program: Program, site: Site) -> list[Site]:
    """The site, and the random ones whose densities depend on it."""
    reached, found = {site.name}, [site]
    for other in program.sites:
        if reached & set(other.parents) and other is not site:
            if other.kind == "deterministic":
                reached.add(other.name)
            elif other.kind == "observed" or other in program.latent:
                found.append(other)
    return found


def _in_parallel(site: Site, blanket: list[Site]) -> bool:
    """Whether every density in the blanket has an axis for each of the site's, as plates arrange."""

    def batch(other: Site) -> tuple[int, ...]:
        return other.shape[:1] if other.lead else other.shape[: len(other.shape) - other.event]

    return not site.event and not site.stepwise and all(
        len(batch(other)) >= len(site.shape) and all(a in (1, b) for a, b in zip(site.shape[::-1], batch(other)[::-1]))
        for other in blanket
    )  # fmt: skip


def _candidates(key: Array, value: Array, count: int | None) -> Array:
    """Values to choose among. Each would have had the same chance of this set, so the choice is a Gibbs step."""
    if count is not None:
        every = jnp.arange(count, dtype=value.dtype).reshape(-1, *(1,) * value.ndim)
        return jnp.broadcast_to(every, (count, *value.shape))
    place_key, stride_key = jax.random.split(key)
    place = jax.random.randint(place_key, value.shape, 0, _CANDIDATES)
    stride = jax.random.choice(stride_key, jnp.array([1, 1, 1, 1, 3, 3, 10, 40]), value.shape)
    steps = jnp.arange(_CANDIDATES).reshape(-1, *(1,) * value.ndim) - place
    return value + (steps * stride).astype(value.dtype)


def _update(target: Target, site: Site, key: Array, point: Point, centring: Array, live: Mapping[str, Array]) -> Array:
    blanket, old = _blanket(target.program, site), point.discrete[site.name]

    def at(value: Array) -> Point:
        return point._replace(discrete=point.discrete | {site.name: value})

    def whole(value: Array) -> Array:
        return target.log_density(at(value), centring, live)

    def element(value: Array, task: tuple[Array, Array]) -> tuple[Array, None]:
        index, keys = task[0], jax.random.split(task[1])
        candidates = _candidates(keys[0], value.ravel()[index], site.family.values)
        options = jax.vmap(lambda x: value.ravel().at[index].set(x).reshape(value.shape))(candidates)
        return options[jax.random.categorical(keys[1], jax.vmap(whole)(options))], None

    if old.size == 1 or not _in_parallel(site, blanket):
        return jax.lax.scan(element, old, (jnp.arange(old.size), jax.random.split(key, old.size)))[0]

    def local(value: Array) -> Array:
        log_probs, total = target.trace(at(value), centring, live=live).log_probs, jnp.zeros(site.shape)
        for x in (log_probs[other.name] for other in blanket if other.name in log_probs):
            x = x.sum(tuple(range(x.ndim - old.ndim)))
            total += x.sum(tuple(np.flatnonzero(np.array(site.shape) == 1)), keepdims=True)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    keys = jax.random.split(key, 3)
    options = _candidates(keys[0], old, site.family.values)
    logits = jax.vmap(local)(options)
    new = jnp.take_along_axis(options, jax.random.categorical(keys[1], logits, axis=0)[None], axis=0)[0]
    # The proposal does not depend on the old value, so this is always accepted if the elements are independent, as
    # their shapes suggest, and is still right if they are not.
    proposed = [jnp.sum(jnp.where(options == x, logits, 0)) for x in (old, new)]
    densities = jax.vmap(whole)(jnp.stack([old, new]))
    ratio = densities[1] - proposed[1] - densities[0] + proposed[0]
    return jnp.where(jnp.log(jax.random.uniform(keys[2])) < ratio, new, old)


def gibbs(
    target: Target, key: Array, point: Point, centring: Array, live: Mapping[str, Array], held: Mapping[str, Array]
) -> Point:
    """Update each discrete site of the point that is not `held`."""
    for number, name in enumerate(point.discrete):
        new = _update(target, target.program.by_name[name], jax.random.fold_in(key, number), point, centring, live)
        new = jnp.where(held.get(name, False), point.discrete[name], new)
        point = point._replace(discrete=point.discrete | {name: new})
    return point
