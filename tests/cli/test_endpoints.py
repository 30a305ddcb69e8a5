import pytest

from foredraft.tools.endpoints import complaint

KEY = 'a/b"c'


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (rb'{"error": {"message": "bad key\n a\/b\"c"}}', "bad key [key]"),
        (rb'{"error": "\u0061/b\"c?"}', "[key]?"),
        (rb'{"detail": "a\/b\"c"}', '{"detail": "[key]"}'),
        (b'<p>a/b"c</p>', "<p>[key]</p>"),
    ],
)
def test_a_complaint_never_shows_the_key(body, shown):
    assert complaint(body, KEY) == shown
