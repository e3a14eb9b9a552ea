"""Deep-learning primitives as a network service. Start with `connect`."""

from tensorwire_engine import primitives as _primitives
from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import (
    AlreadyExecuted,
    Busy,
    CallNotFound,
    Cancelled,
    CheckFailed,
    DeadlineExceeded,
    DeviceLost,
    EngineNotFound,
    Forbidden,
    GroupFailed,
    IndexOutOfRange,
    InvalidArguments,
    LimitExceeded,
    MalformedRequest,
    NotFound,
    OutOfMemory,
    OutOfOrder,
    PrimitiveNotFound,
    RequestTimeout,
    SessionNotFound,
    StreamNotFound,
    TensorInvalid,
    TensorNotFound,
    TensorwireError,
    Unauthorized,
    Unavailable,
    Unimplemented,
    UnsupportedMediaType,
)
from tensorwire_engine.core.memory import MemoryDesc, MemorySpec
from tensorwire_engine.primitives import *  # noqa: F403 (the descriptor classes are the engine's contracts)
from tensorwire_engine.primitives.contract.attributes import (
    BinaryPostOp,
    EltwisePostOp,
    PReLUPostOp,
    Quantization,
    SumPostOp,
)
from tensorwire_engine.programs.model import Program

from . import ops, optim
from ._core.modes import Async
from ._core.primitive import Outputs, Primitive
from ._core.stream import Stream
from ._core.tensor import Tensor
from ._session.checkpoint import Checkpoint
from ._session.connect import connect, connect_async
from ._session.groups import form_group
from ._session.onnx import OnnxModel
from ._session.profile import Profile
from ._session.session import Session
from ._tracing.compiled import Compiled
from ._tracing.gradients import value_and_grad

__all__ = [
    "AlreadyExecuted",
    "Async",
    "BinaryPostOp",
    "Busy",
    "CallNotFound",
    "Cancelled",
    "CheckFailed",
    "Checkpoint",
    "Compiled",
    "DType",
    "DeadlineExceeded",
    "DeviceLost",
    "EltwisePostOp",
    "EngineNotFound",
    "Forbidden",
    "GroupFailed",
    "IndexOutOfRange",
    "InvalidArguments",
    "LimitExceeded",
    "MalformedRequest",
    "MemoryDesc",
    "MemorySpec",
    "NotFound",
    "OnnxModel",
    "OutOfMemory",
    "OutOfOrder",
    "Outputs",
    "PReLUPostOp",
    "Primitive",
    "PrimitiveNotFound",
    "Profile",
    "Program",
    "Quantization",
    "RequestTimeout",
    "Session",
    "SessionNotFound",
    "Stream",
    "StreamNotFound",
    "SumPostOp",
    "Tensor",
    "TensorInvalid",
    "TensorNotFound",
    "TensorwireError",
    "Unauthorized",
    "Unavailable",
    "Unimplemented",
    "UnsupportedMediaType",
    "connect",
    "connect_async",
    "form_group",
    "ops",
    "optim",
    "value_and_grad",
]
__all__ += _primitives.__all__
