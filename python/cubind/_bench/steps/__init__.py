"""The steps of whole models that the suite `models` times."""
