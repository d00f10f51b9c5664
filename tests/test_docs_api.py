"""The API reference says what the docstrings say, and covers the public names."""

import pytest

import fastdt
from docs import generate_api

NAMES = [name for names in generate_api.SECTIONS.values() for name in names]


def test_the_page_is_up_to_date():
    if generate_api.PAGE.read_text("utf-8") != generate_api.page():
        pytest.fail(f"docs/api.md is stale. Renew it with: {generate_api.COMMAND}", pytrace=False)


def test_every_name_that_fastdt_exports_is_listed():
    assert {f"fastdt.{name}" for name in fastdt.__all__} <= set(NAMES)


def test_every_listed_name_has_a_docstring():
    assert [name for name in NAMES if not generate_api.docstring(generate_api.find(name)[0])] == []
