"""NumPy's and PyTorch's functions on tensors. Each queues its ops, or under `Session.compile` adds them to a program.

Wherever a function takes a tensor it also takes an array, as long as one of its arguments is a tensor.
"""

from tensorwire_engine.programs import functions as _functions

from . import _kinds
from ._kinds import run
from ._lifting import lifted as _lifted

__all__ = [
    "abs", "adaptive_avg_pool", "add", "add_all", "all", "any", "argmax", "argmin", "attention", "avg_pool",
    "batch_norm", "broadcast_to", "ceil", "channel_shuffle", "clip", "concat", "conv", "conv_transpose", "cos",
    "cross_entropy", "cumsum", "detach", "divide", "dropout", "elu", "embedding", "equal", "erf", "exp", "flatten",
    "flip", "floor", "floor_divide", "full_like", "gather", "gelu", "greater", "greater_equal", "group_norm", "gru",
    "hardsigmoid", "hardswish", "iota_like", "layer_norm", "lbr_gru", "leaky_relu", "less", "less_equal", "linear",
    "local_response_norm", "log", "log_softmax", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp",
    "lstm", "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "mish", "mse_loss", "multiply",
    "negative", "norm", "not_equal", "one_hot", "pad", "power", "prelu", "prod", "put_along_axis", "relu", "remainder",
    "reorder", "reshape", "resize", "rms_norm", "round", "rsqrt", "run", "scatter", "sigmoid", "sign", "silu", "sin",
    "softmax", "softplus", "split", "sqrt", "square", "squeeze", "stack", "subtract", "sum", "swapaxes",
    "take_along_axis", "tanh", "tile", "top_k", "transpose", "tril", "triu", "unsqueeze", "vanilla_rnn", "var", "where",
]  # fmt: skip

# Elementwise
abs = _lifted(_functions.abs)
add = _lifted(_functions.add)
ceil = _lifted(_functions.ceil)
clip = _lifted(_functions.clip)
cos = _lifted(_functions.cos)
divide = _lifted(_functions.divide)
elu = _lifted(_functions.elu)
equal = _lifted(_functions.equal)
erf = _lifted(_functions.erf)
exp = _lifted(_functions.exp)
floor = _lifted(_functions.floor)
floor_divide = _lifted(_functions.floor_divide)
gelu = _lifted(_functions.gelu)
greater = _lifted(_functions.greater)
greater_equal = _lifted(_functions.greater_equal)
hardsigmoid = _lifted(_functions.hardsigmoid)
hardswish = _lifted(_functions.hardswish)
leaky_relu = _lifted(_functions.leaky_relu)
less = _lifted(_functions.less)
less_equal = _lifted(_functions.less_equal)
log = _lifted(_functions.log)
logical_and = _lifted(_functions.logical_and)
logical_not = _lifted(_functions.logical_not)
logical_or = _lifted(_functions.logical_or)
logical_xor = _lifted(_functions.logical_xor)
maximum = _lifted(_functions.maximum)
minimum = _lifted(_functions.minimum)
mish = _lifted(_functions.mish)
multiply = _lifted(_functions.multiply)
negative = _lifted(_functions.negative)
not_equal = _lifted(_functions.not_equal)
power = _lifted(_functions.power)
prelu = _lifted(_functions.prelu)
relu = _lifted(_functions.relu)
remainder = _lifted(_functions.remainder)
round = _lifted(_functions.round)
rsqrt = _lifted(_functions.rsqrt)
sigmoid = _lifted(_functions.sigmoid)
sign = _lifted(_functions.sign)
silu = _lifted(_functions.silu)
sin = _lifted(_functions.sin)
softplus = _lifted(_functions.softplus)
sqrt = _lifted(_functions.sqrt)
square = _lifted(_functions.square)
subtract = _lifted(_functions.subtract)
tanh = _lifted(_functions.tanh)
where = _lifted(_functions.where)

# Along axes
all = _lifted(_functions.all)
any = _lifted(_functions.any)
argmax = _lifted(_functions.argmax)
argmin = _lifted(_functions.argmin)
cumsum = _lifted(_functions.cumsum)
log_softmax = _lifted(_functions.log_softmax)
logsumexp = _lifted(_functions.logsumexp)
max = _lifted(_functions.max)
mean = _lifted(_functions.mean)
min = _lifted(_functions.min)
norm = _lifted(_functions.norm)
prod = _lifted(_functions.prod)
softmax = _lifted(_functions.softmax)
sum = _lifted(_functions.sum)
top_k = _lifted(_functions.top_k)
var = _lifted(_functions.var)

# Shapes
broadcast_to = _lifted(_functions.broadcast_to)
concat = _lifted(_functions.concat)
detach = _lifted(_functions.detach)
flatten = _lifted(_functions.flatten)
flip = _lifted(_functions.flip)
full_like = _lifted(_functions.full_like)
pad = _lifted(_functions.pad)
reshape = _lifted(_functions.reshape)
split = _lifted(_functions.split)
squeeze = _lifted(_functions.squeeze)
stack = _lifted(_functions.stack)
swapaxes = _lifted(_functions.swapaxes)
tile = _lifted(_functions.tile)
transpose = _lifted(_functions.transpose)
unsqueeze = _lifted(_functions.unsqueeze)

# Indices
embedding = _lifted(_functions.embedding)
gather = _lifted(_functions.gather)
one_hot = _lifted(_functions.one_hot)
put_along_axis = _lifted(_functions.put_along_axis)
scatter = _lifted(_functions.scatter)
take_along_axis = _lifted(_functions.take_along_axis)
tril = _lifted(_functions.tril)
triu = _lifted(_functions.triu)

# Layers and losses
adaptive_avg_pool = _lifted(_functions.adaptive_avg_pool)
attention = _lifted(_functions.attention)
avg_pool = _lifted(_functions.avg_pool)
batch_norm = _lifted(_functions.batch_norm)
channel_shuffle = _lifted(_functions.channel_shuffle)
conv = _lifted(_functions.conv)
conv_transpose = _lifted(_functions.conv_transpose)
cross_entropy = _lifted(_functions.cross_entropy)
dropout = _lifted(_functions.dropout)
group_norm = _lifted(_functions.group_norm)
layer_norm = _lifted(_functions.layer_norm)
linear = _lifted(_functions.linear)
local_response_norm = _lifted(_functions.local_response_norm)
matmul = _lifted(_functions.matmul)
max_pool = _lifted(_functions.max_pool)
mse_loss = _lifted(_functions.mse_loss)
resize = _lifted(_functions.resize)
rms_norm = _lifted(_functions.rms_norm)

# The other kinds of primitive
add_all = _lifted(_kinds.add_all)
gru = _lifted(_kinds.gru)
iota_like = _lifted(_kinds.iota_like)
lbr_gru = _lifted(_kinds.lbr_gru)
lstm = _lifted(_kinds.lstm)
reorder = _lifted(_kinds.reorder)
vanilla_rnn = _lifted(_kinds.vanilla_rnn)
