import os

import jax
from hypothesis import HealthCheck, settings

# The tests run in JAX's default 32-bit mode, as most users do, and with no implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "jppv",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("JPPV_EXAMPLES", 30)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jppv")
