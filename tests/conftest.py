"""Settings for every test."""

from hypothesis import HealthCheck, settings

# An example may have to wait for a driver build, so none has a deadline.
settings.register_profile(
    "seeded",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
