"""Two sets of options for XLA's compiler."""

import jax

AS_USERS_COMPILE = {"xla_backend_optimization_level": 3}
"""XLA's defaults."""

QUICK = {"xla_backend_optimization_level": 0}
"""With these, XLA compiles in a third of the time."""

if jax.__version_info__ < (0, 11):  # later versions abort at this option
    AS_USERS_COMPILE["xla_cpu_use_fusion_emitters"] = True
    QUICK["xla_cpu_use_fusion_emitters"] = False


def as_flags(options):
    """For the environment variable XLA_FLAGS."""
    return " ".join(f"--{name}={value}".lower() for name, value in options.items())
