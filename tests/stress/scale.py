"""These tests are short by default, and long under `--hypothesis-profile stress`."""

from hypothesis import HealthCheck, given, seed, settings

IS_LONG = settings.get_current_profile_name() == "stress"


def for_all(count, number=0, **strategies):
    """Run the decorated property now, on `count` examples drawn from the seed `number`."""
    chosen = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return lambda check: seed(number)(chosen(given(**strategies)(check)))()
