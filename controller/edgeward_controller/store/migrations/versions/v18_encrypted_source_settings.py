"""The settings of a source rule may be ciphertext, because a sub-stream can hold a secret.

No table changes, and the settings that are stored in the clear hold none. The new revision stops an earlier controller
from opening rules that it cannot read.
"""

revision = "18"
down_revision = "17"


def upgrade() -> None:
    pass
