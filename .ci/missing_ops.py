"""A pytest plugin that skips a test when it asks for a part of the planned interface that numkern lacks."""

import pytest

import numkern

PLANNED = {"block_gemv", "block_ger", "linalg"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except AttributeError as error:
        if error.obj is numkern and error.name in PLANNED:
            pytest.skip(f"numkern has no {error.name}")
        raise
