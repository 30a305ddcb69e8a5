from types import SimpleNamespace

import pytest

from foredraft.cluster.api.disclosures import disclosures
from foredraft.cluster.api.receipts import Identity


@pytest.mark.parametrize(
    ("auditors", "is_shown"), [("org/m", False), ("org/m@abc", False), ("org/m@def", True), ("org/other@abc", True)]
)
def test_the_receipts_own_model_at_its_own_revision_is_no_other_name(auditors, is_shown):
    issued = SimpleNamespace(identity=Identity("org/m", "abc"), max_tokens=1)
    receipt = SimpleNamespace(issued=issued, defaults={}, query=SimpleNamespace(max_tokens=1))
    first = next(disclosures(receipt, SimpleNamespace(same_fingerprint=True), Identity(auditors, "abc")))
    assert ("names the model" in first) == is_shown
