import jaxpt
from docs import api


def test_the_reference_has_every_public_name():
    assert sorted(name for names in api.SECTIONS.values() for name in names) == sorted(
        jaxpt.__all__
    )


def test_the_reference_is_current():
    assert api.PAGE.read_text() == api.page(), "Run `make docs`."
