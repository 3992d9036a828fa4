"""Normal models that differ in their prior's centre and in their noise."""

from typing import Any

import jppv


def average(y: Any, prior_sd: float) -> jppv.Model:
    """Each member's key holds its level of each factor."""
    members = {
        (centre, noise): jppv.models.Normal.from_data(y, prior_mean=centre, prior_sd=prior_sd, noise_sd=noise)
        for centre in (4, 6)
        for noise in (0.5, 1)
    }
    return jppv.ModelAverage(members, ("centre", "noise"))
