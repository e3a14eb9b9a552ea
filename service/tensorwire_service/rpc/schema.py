"""The messages of `inference.GRPCInferenceService`, as KServe and Triton define them.

Fields that this server neither reads nor writes are left out. A test compares the rest with Triton's generated module.
"""

from __future__ import annotations

from ..kserve import triton_schema
from ..kserve.protobuf_tables import message_classes

_MESSAGES = {
    "Empty": "",
    "ModelRequest": "name:string version:string",
    "LiveResponse": "live:bool",
    "ReadyResponse": "ready:bool",
    "ServerMetadata": "name:string version:string extensions:string[]",
    "ModelMetadata": "name:string versions:string[] platform:string inputs:TensorMetadata[] outputs:TensorMetadata[]",
    "TensorMetadata": "name:string datatype:string shape:int64[]",
    "ConfigResponse": "config:ModelConfig",
    "InferRequest": """model_name:string model_version:string id:string parameters:InferParameter[string]
        inputs:Tensor[] outputs:RequestedOutput[] raw_input_contents:bytes[]""",
    "InferResponse": """model_name:string model_version:string id:string parameters:InferParameter[string]
        outputs:Tensor[] raw_output_contents:bytes[]""",
    "StreamResponse": "error_message:string infer_response:InferResponse",
    "InferParameter": "bool_param:bool int64_param:int64 string_param:string double_param:double uint64_param:uint64",
    "Tensor": "name:string datatype:string shape:int64[] parameters:InferParameter[string] contents:Contents",
    "RequestedOutput": "name:string parameters:InferParameter[string]",
    "Contents": """bool_contents:bool[] int_contents:int32[] int64_contents:int64[] uint_contents:uint32[]
        uint64_contents:uint64[] fp32_contents:float[] fp64_contents:double[] bytes_contents:bytes[]""",
    "StatisticsResponse": "model_stats:ModelStatistics[]",
    "ModelStatistics": """name:string version:string last_inference:uint64 inference_count:uint64
        execution_count:uint64 inference_stats:InferStatistics batch_stats:BatchStatistics[]""",
    "InferStatistics": """success:Duration fail:Duration queue:Duration compute_input:Duration compute_infer:Duration
        compute_output:Duration cache_hit:Duration cache_miss:Duration""",
    "BatchStatistics": "batch_size:uint64 compute_input:Duration compute_infer:Duration compute_output:Duration",
    "Duration": "count:uint64 ns:uint64",
    "IndexRequest": "ready:bool=2",
    "IndexResponse": "models:IndexEntry[]",
    "IndexEntry": "name:string version:string state:string reason:string",
    "RepositoryRequest": "model_name:string=2 parameters:RepositoryParameter[string]",
    "RepositoryParameter": "bool_param:bool int64_param:int64 string_param:string bytes_param:bytes",
    "HealthResponse": "status:ServingStatus",
}
_ENUMS = {"ServingStatus": "UNKNOWN SERVING NOT_SERVING"}

CLASSES = message_classes(triton_schema.MESSAGES | _MESSAGES, triton_schema.ENUMS | _ENUMS)
