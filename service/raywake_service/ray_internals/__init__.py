"""All that the service knows of Ray's private parts. No other module of the service names any.

This is what ties Raywake to the versions of Ray. `tests/service/test_ray_internals.py` lists the names.
The parts are separate files because importing Ray Train, or the Jobs client, takes seconds.
"""
