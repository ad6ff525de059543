"""The one suite that every store must pass. It needs pytest."""

import pytest

pytest.register_assert_rewrite(  # So that a failure shows both sides, as in one's own tests.
    *(
        f"{__name__}.{module}"
        for module in (
            "queries_and_documents",
            "mail_and_claims",
            "ownership",
            "records",
            "steps",
            "streamed_text",
        )
    )
)

from .mail_and_claims import MailAndClaims  # noqa: E402
from .ownership import Ownership  # noqa: E402
from .queries_and_documents import QueriesAndDocuments  # noqa: E402
from .records import Records  # noqa: E402
from .streamed_text import StreamedText  # noqa: E402


class StoreContract(Records, Ownership, MailAndClaims, QueriesAndDocuments, StreamedText):
    """Subclass this as `TestSomething`, and give it a `make_store` fixture."""
