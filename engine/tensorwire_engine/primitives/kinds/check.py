"""The contract of `check`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...core.dtypes import ALL_DTYPES
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Assertion, Signature


class Check(Descriptor):
    """Fails the request with `check_failed` if any element of `src` is 0.

    `src` has any dtype, and rank 0 to 12. The op has no output, but a program never removes it as dead code. As with an
    index out of range, the failing request or program updates no tensor.
    """

    kind: Literal["check"] = "check"
    message: Annotated[str, Field(max_length=1000)] = "an element is 0"
    """The text of the error."""
    src: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"message": "integer division by zero"},
        "inputs": {"src": {"data": [3, -1], "dtype": "s64"}},
        "outputs": {},
    }

    def _declare(self, signature: Signature) -> None:
        signature.source("src", ALL_DTYPES)
        signature.reads("src")
        signature.index_rule = Assertion("src", self.message)
