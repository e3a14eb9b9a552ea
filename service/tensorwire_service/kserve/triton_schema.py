"""The schema of Triton's model configuration, for the text of `config.pbtxt` and for gRPC.

Triton's own generated module comes only with its client, which is too much to depend on. A test compares this table
with that module.
"""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Any

from tensorwire_engine.core.errors import Unimplemented

from .protobuf_tables import message_classes

ENUMS = {
    "DataType": "TYPE_INVALID TYPE_BOOL TYPE_UINT8 TYPE_UINT16 TYPE_UINT32 TYPE_UINT64 TYPE_INT8 TYPE_INT16 TYPE_INT32"
    " TYPE_INT64 TYPE_FP16 TYPE_FP32 TYPE_FP64 TYPE_STRING TYPE_BF16",
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "BatchInputKind": "BATCH_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO"
    " BATCH_MAX_ELEMENT_COUNT_AS_SHAPE BATCH_ITEM_SHAPE BATCH_ITEM_SHAPE_FLATTEN",
    "BatchOutputKind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
    "Priority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "TimeoutAction": "REJECT DELAY",
    "ControlKind": "CONTROL_SEQUENCE_START CONTROL_SEQUENCE_READY CONTROL_SEQUENCE_END CONTROL_SEQUENCE_CORRID",
    "InstanceKind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "SecondaryDeviceKind": "KIND_NVDLA",
}

MESSAGES = {
    "ModelConfig": """name:string platform:string version_policy:VersionPolicy max_batch_size:int32 input:Input[]
        output:Output[] instance_group:InstanceGroup[] default_model_filename:string cc_model_filenames:string[string]
        metric_tags:string[string] dynamic_batching:DynamicBatching optimization:Optimization
        sequence_batching:SequenceBatching parameters:Parameter[string] ensemble_scheduling:Ensemble
        model_warmup:Warmup[] backend:string model_operations:Operations model_transaction_policy:TransactionPolicy
        batch_input:BatchInput[] batch_output:BatchOutput[] model_repository_agents:Agents=23 response_cache:Switch
        runtime:string model_metrics:Metrics""",
    "VersionPolicy": "latest:Latest all:All specific:Specific",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:int64[]",
    "Input": """name:string data_type:DataType format:Format dims:int64[] reshape:Reshape is_shape_tensor:bool
        allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name:string data_type:DataType dims:int64[] label_filename:string reshape:Reshape is_shape_tensor:bool
        is_non_linear_format_io:bool""",
    "Reshape": "shape:int64[]",
    "BatchInput": "kind:BatchInputKind target_name:string[] data_type:DataType source_input:string[]",
    "BatchOutput": "target_name:string[] kind:BatchOutputKind source_input:string[]",
    "Optimization": """graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch gather_kernel_buffer_threshold:uint32
        eager_batching:bool""",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:GraphSpec[] output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:Shape[string] graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:Shape[string]",
    "Shape": "dim:int64[]",
    "Accelerators": "gpu_execution_accelerator:Plugin[] cpu_execution_accelerator:Plugin[]",
    "Plugin": "name:string parameters:string[string]",
    "Switch": "enable:bool",
    "DynamicBatching": """preferred_batch_size:int32[] max_queue_delay_microseconds:uint64 preserve_ordering:bool
        priority_levels:uint64 default_priority_level:uint64 default_queue_policy:QueuePolicy
        priority_queue_policy:QueuePolicy[uint64]""",
    "QueuePolicy": """timeout_action:TimeoutAction default_timeout_microseconds:uint64 allow_timeout_override:bool
        max_queue_size:uint32""",
    "SequenceBatching": """max_sequence_idle_microseconds:uint64 control_input:ControlInput[] direct:Direct
        oldest:Oldest state:State[] iterative_sequence:bool""",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": """max_candidate_sequences:int32 preferred_batch_size:int32[] max_queue_delay_microseconds:uint64
        preserve_ordering:bool""",
    "ControlInput": "name:string control:Control[]",
    "Control": """kind:ControlKind int32_false_true:int32[] fp32_false_true:float[] data_type:DataType
        bool_false_true:bool[]""",
    "State": """input_name:string output_name:string data_type:DataType dims:int64[] initial_state:InitialState[]
        use_same_buffer_for_input_output:bool use_growable_memory:bool""",
    "InitialState": "data_type:DataType dims:int64[] zero_data:bool data_file:string name:string",
    "Ensemble": "step:Step[] max_inflight_requests:uint32",
    "Step": """model_name:string model_version:int64 input_map:string[string] output_map:string[string]
        model_namespace:string""",
    "InstanceGroup": """name:string count:int32 gpus:int32[] kind:InstanceKind profile:string[] rate_limiter:RateLimiter
        passive:bool secondary_devices:SecondaryDevice[] host_policy:string""",
    "RateLimiter": "resources:Resource[] priority:uint32",
    "Resource": "name:string global:bool count:uint32",
    "SecondaryDevice": "kind:SecondaryDeviceKind device_id:int64",
    "Parameter": "string_value:string",
    "Warmup": "name:string batch_size:uint32 inputs:WarmupInput[string] count:uint32",
    "WarmupInput": "data_type:DataType dims:int64[] zero_data:bool random_data:bool input_data_file:string",
    "Operations": "op_library_filename:string[]",
    "TransactionPolicy": "decoupled:bool",
    "Agents": "agents:Plugin[]",
    "Metrics": "metric_control:MetricControl[]",
    "MetricControl": "metric_identifier:MetricIdentifier histogram_options:HistogramOptions",
    "MetricIdentifier": "family:string",
    "HistogramOptions": "buckets:double[]",
}


def parse(text: str) -> Any:
    """A `ModelConfig` message. Raises `ValueError`, with the line and column, for bad syntax or an unknown key."""
    if not find_spec("onnx"):  # which brings protobuf
        raise Unimplemented(
            'serving models needs the extra `onnx`: run pip install ".[onnx]" in your clone of tensorwire'
        )
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, model_config_class()())
    except text_format.ParseError as error:
        raise ValueError(error) from None


@cache
def model_config_class() -> Any:
    return message_classes(MESSAGES, ENUMS)["ModelConfig"]
