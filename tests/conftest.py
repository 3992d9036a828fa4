import os

# LAPACK's threads spin while they wait, which starves the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
from hypothesis import HealthCheck, settings

# The tests run in JAX's default 32-bit mode, as most users do, and with no implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Most of the suite's time is compilation, which XLA's older code generator halves where there is one.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"

settings.register_profile(
    "jppv",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("JPPV_EXAMPLES", 30)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("jppv")
